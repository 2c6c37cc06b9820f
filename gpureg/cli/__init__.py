"""The `gpureg` command."""
