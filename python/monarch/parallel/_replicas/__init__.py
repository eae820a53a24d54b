"""This package runs a trainer's commands on replicas, as the tasks of a run of `monarch.ft`.

`collector` runs in the controller, and the other modules run in the ranks of the replicas.
"""
