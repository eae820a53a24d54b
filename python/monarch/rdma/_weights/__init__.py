"""This package implements `WeightStore`, which carries versions of a model's weights.

A store has one `VersionRegistry` actor, which says which versions exist, and on each host that
uses it a `HostCache` actor, which holds them in shared memory. Each process has a `CacheClient`.
"""
