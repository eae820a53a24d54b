"""This module holds the values that a store's clients, host caches and registry send each other.

A version has one *shard* for each rank of its publisher: a run of memory with that rank's local
tensors. The module needs no torch, so that the store's own procs start quickly.
"""

from typing import NamedTuple

from monarch._base.memory import MemoryAddress


class Participant(NamedTuple):
    """A participant is one rank in one publish or pull, which all ranks of a group call."""

    group: str  # a name that its ranks share, which differs for publishes and pulls
    sequence: int  # counts the group's calls, from 1
    rank: int
    group_size: int


class PublishedShard(NamedTuple):
    """A shard record says where one rank's part of a version was published."""

    layout_digest: bytes
    size: int
    cache_id: int
    publish_id: int  # that host cache's id for the publish


class ShardReport(NamedTuple):
    """A `ShardReport` is what one rank says about the shard that it publishes."""

    layout_digest: bytes
    layout: bytes | None  # an encoded `ShardLayout`, or None if the registry has it already
    version: int | None
    checksums: list[int]  # one for each tensor, or none at all


class RetainedVersions(NamedTuple):
    """This tells a host cache to free each version before `newest` that is not in `versions`."""

    newest: int
    versions: list[int]


class PublishGrant(NamedTuple):
    """A host cache gives this to a publisher, which then writes its shard to `address`."""

    operation_id: int
    address: MemoryAddress


class PullGrant(NamedTuple):
    """A host cache gives this to a reader. It keeps the version until the pull has ended."""

    operation_id: int
    version: int
    shards: list[PublishedShard]
    addresses: list[MemoryAddress | None]  # None for a shard that another host has published
