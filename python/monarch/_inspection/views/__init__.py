"""Shows a job's state in a terminal or as a file."""
