"""This package runs a trainer's commands on replicas, as the steps of a run of `monarch.ft`.

`command_log` runs in the controller, and the other modules run in the ranks of the replicas.
"""
