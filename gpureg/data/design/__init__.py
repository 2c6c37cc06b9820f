"""Blocks of rows with their masks and groups, and designs derived from others."""
