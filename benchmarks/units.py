"""Figures as text, to three significant digits."""

from typing import Any


def digits(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.10g}"


def seconds(value: float) -> str:
    value = float(f"{value:.3g}")
    if value < 1e-3:
        return f"{digits(value * 1e6)} µs"
    return f"{digits(value * 1e3)} ms" if value < 1 else f"{digits(value)} s"


def percent(fraction: float) -> str:
    return f"{fraction:.2%}"


def mebibytes(size_bytes: float) -> str:
    return f"{size_bytes / (1 << 20):.1f} MiB"


def in_bytes(size_bytes: float) -> str:
    return f"{digits(size_bytes)} B"


def dimensions(strategy: Any) -> str:
    """The sizes of a `Strategy` that are not 1."""
    names = (
        "data",
        "shard",
        "tensor",
        "pipeline",
        "expert",
        "context",
        "interleave",
        "micro_batches",
    )
    return ", ".join(f"{name}={size}" for name in names if (size := getattr(strategy, name)) > 1)
