"""This package shows a job's state in a terminal, or writes it to a file."""
