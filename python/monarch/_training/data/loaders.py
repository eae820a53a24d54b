"""This module checks the `data` that a user gives, and chooses how to read it."""

from typing import Any

from torch.utils import data

from monarch._base.errors import UsageError
from monarch._torch.dataloader import has_own_iteration, index_sampler_of
from monarch._training.data.batch_sequence import BatchSequence
from monarch._training.data.samplers import SampledBatches
from monarch._training.data.sampling import has_plain_order
from monarch._training.data.stream import StreamBatches


def loader_of(source: Any, batch_size: int | None = None) -> data.DataLoader[Any]:
    """Returns a loader for a data set or a `DataLoader`, and refuses one that cannot be followed.

    For a stream or a sampler, `batch_size` takes the place of the loader's.
    """
    # Not `isinstance`, which a wrapper such as Accelerate's answers for what it wraps.
    is_loader = issubclass(type(source), data.DataLoader)
    if not is_loader and hasattr(source, "dataset") and not _is_dataset(source):
        raise UsageError(
            f"data is a {type(source).__name__}, which wraps a DataLoader in a way that cannot "
            "be followed. Give the DataLoader itself, and prepare each batch in its collate_fn"
        )
    loader: data.DataLoader[Any] = source if is_loader else data.DataLoader(source)
    if not _is_dataset(loader.dataset):
        raise UsageError(
            "data needs a data set with __len__ and __getitem__, or an IterableDataset, so that "
            "its samples can be read again after a failure"
        )
    if loader.batch_sampler is None:
        raise UsageError(
            "each step's samples are shared out before they are collated, so the DataLoader must "
            "make the batches. Give it a batch_size, and let the data set give single samples"
        )
    if not has_plain_order(loader):
        return _with_own_order(loader, batch_size or loader.batch_size)
    if len(loader) != len(batches := index_sampler_of(loader)):
        raise UsageError(
            f"{type(loader).__name__} has {len(loader)} batches where its samples make "
            f"{len(batches)}, but the samples are picked for each step. Pick them with a Subset"
        )
    return loader


def sequence_of(loader: data.DataLoader[Any], history: int = 1) -> BatchSequence | None:
    """Returns None for a loader whose samples a `Sampling` computes."""
    if isinstance(loader.dataset, data.IterableDataset):
        return StreamBatches(loader, history)
    return None if has_plain_order(loader) else SampledBatches(loader, history)


def _with_own_order(loader: data.DataLoader[Any], batch_size: int | None) -> data.DataLoader[Any]:
    """Returns a plain `DataLoader` with the same stream or sampler."""
    # The `__iter__` of torchdata's loader only adds a state, whose place our own takes.
    if has_own_iteration(loader) and not type(loader).__module__.startswith("torchdata."):
        raise UsageError(
            f"{type(loader).__name__} has its own __iter__, which cannot be followed for a stream "
            "or a sampler. Give a plain DataLoader, and prepare each batch in its collate_fn"
        )
    if getattr(loader.sampler, "num_replicas", 1) > 1:
        raise UsageError(
            f"the {type(loader.sampler).__name__} leaves out most samples, but each step's are "
            "shared out for you. Give the DataLoader shuffle=True in its place"
        )
    kept = "collate_fn", "num_workers", "persistent_workers", "prefetch_factor", "worker_init_fn"
    kept_too = "pin_memory", "timeout", "multiprocessing_context", "generator"
    options = {name: getattr(loader, name) for name in (*kept, *kept_too)}
    if loader.batch_size is None:
        return data.DataLoader(loader.dataset, batch_sampler=loader.batch_sampler, **options)
    if not isinstance(loader.dataset, data.IterableDataset):
        options["sampler"] = loader.sampler
    return data.DataLoader(loader.dataset, batch_size, drop_last=loader.drop_last, **options)


def _is_dataset(dataset: Any) -> bool:
    can_index = hasattr(type(dataset), "__getitem__") or hasattr(type(dataset), "__getitems__")
    return isinstance(dataset, data.IterableDataset) or (can_index and hasattr(dataset, "__len__"))
