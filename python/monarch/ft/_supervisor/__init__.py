"""The supervisor's proc, which starts replicas and carries out the coordinator's orders."""
