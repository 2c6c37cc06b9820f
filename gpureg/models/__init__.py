"""A module for each fitter and its result."""
