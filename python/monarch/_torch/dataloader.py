"""This module reaches the steps of a `DataLoader`'s iteration that lie below its `__iter__`."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader


def index_sampler_of(loader: DataLoader[Any]) -> Any:
    """Returns the sampler that gives the indices for each of the loader's batches."""
    return loader._index_sampler


def has_own_iteration(loader: DataLoader[Any]) -> bool:
    """Returns whether the loader's class overrides how a `DataLoader` iterates."""
    names = "__iter__", "_get_iterator"
    return any(getattr(type(loader), name) is not getattr(DataLoader, name) for name in names)


def new_iterator(loader: DataLoader[Any]) -> Iterator[Any]:
    """Returns the iterator that `DataLoader.__iter__` would, without a subclass's `__iter__`."""
    return loader._get_iterator()


def replace_new_iterator(loader: DataLoader[Any], make: Callable[[], Iterator[Any]]) -> None:
    """Has `DataLoader.__iter__` get this loader's iterators from `make`."""
    vars(loader)["_get_iterator"] = make


def forget_iterator(loader: DataLoader[Any]) -> None:
    """Drops the iterator that a loader with persistent workers keeps from one epoch to the next."""
    vars(loader)["_iterator"] = None
