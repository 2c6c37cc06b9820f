"""Levels, knots and column names, learned from a table."""
