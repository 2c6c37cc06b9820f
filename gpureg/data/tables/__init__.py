"""Any input as typed columns."""
