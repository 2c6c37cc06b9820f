"""Paths of penalised fits."""
