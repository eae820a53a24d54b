"""This package handles batches, their losses, and the statistics that span a whole batch."""
