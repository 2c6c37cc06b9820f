"""Searches over models and penalties. They run on the host, from condensed rows."""
