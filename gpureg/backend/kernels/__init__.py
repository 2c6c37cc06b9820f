"""Blocks of rows, the passes over them, and their products behind one interface."""
