"""The triangular `Factor`: how it is built, merged, judged for rank, solved and refined."""
