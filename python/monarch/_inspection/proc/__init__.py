"""These modules answer an inspection from inside the inspected process."""
