"""This package runs in the procs that pass messages between the supervisor and many ranks."""
