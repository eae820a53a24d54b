"""Batches, their losses, and the quantities that are taken over a whole batch."""
