"""Named arrays and JSON, to and from a file."""
