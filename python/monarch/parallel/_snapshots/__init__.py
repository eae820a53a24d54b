"""This package has the controller's parts of a trainer that survives with one sharded copy.

`stores` keeps a `SnapshotStore` running on each host, `rank_procs` starts and ends the ranks, and
`history` has what the controller keeps of each snapshot, and the commands since then.
"""
