"""Covariances, tests, intervals and diagnostics, as plain functions of a solution."""
