"""This package reads and writes another process's memory without its help, and moves weights."""

from monarch.rdma._buffer import RDMAAction, RDMABuffer
from monarch.rdma._service import (
    RDMAReadTransferWarning,
    RDMAStats,
    RDMATcpFallbackWarning,
    RDMATransferError,
    RDMAWriteTransferWarning,
    get_rdma_backend,
    is_ibverbs_available,
    is_rdma_available,
    stats,
)
from monarch.rdma._weights.store import WeightStore

__all__ = [
    "RDMAAction",
    "RDMABuffer",
    "RDMAReadTransferWarning",
    "RDMAStats",
    "RDMATcpFallbackWarning",
    "RDMATransferError",
    "RDMAWriteTransferWarning",
    "WeightStore",
    "get_rdma_backend",
    "is_ibverbs_available",
    "is_rdma_available",
    "stats",
]
