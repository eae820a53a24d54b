"""These modules decide which version of the user's code a proc runs."""
