"""This package runs in the supervisor's proc, which starts replicas and gives them their orders."""
