"""Searches over sets of terms."""
