"""A run's *position* is its seed and its place in the data. This module saves and resumes it."""

import dataclasses
from typing import Any

from monarch._base.errors import UsageError
from monarch._training.checkpoint.paths import Location
from monarch._training.data.batch_sequence import BatchSequence, require_same_data
from monarch._training.data.sampling import Sampling
from monarch.parallel._config import TrainerConfig
from monarch.parallel._rank.state.sharded import StateMetadata

_ANOTHER_RUN = "To go on from the checkpoint's state all the same, give load resume=False"


def sampling_of(loader: Any, metadata: StateMetadata) -> Sampling:
    """Returns the order in which the run with this metadata reads the loader's samples."""
    assert metadata.seed is not None
    sampling = Sampling.of_loader(loader, metadata.seed, seed_wins=metadata.is_seeded)
    if metadata.has_first_order:  # format 1 knew neither a loader's generators nor `drop_last`
        return Sampling(sampling.seed, sampling.dataset_size, sampling.shuffle)
    return sampling


def record_position(metadata: StateMetadata, config: TrainerConfig, samples: int) -> None:
    """Adds the position to the metadata of a new checkpoint."""
    metadata.samples = samples
    if config.data is not None:
        sampling = sampling_of(config.data, metadata)
        metadata.dataset_size = sampling.dataset_size
        metadata.sampling = dataclasses.asdict(sampling)


def resume_position(
    metadata: StateMetadata,
    config: TrainerConfig,
    sequence: BatchSequence | None,
    path: Location,
    resume: bool,
) -> None:
    """Changes a checkpoint's metadata to the position that this trainer is to have, or refuses."""
    if resume and metadata.resume_obstacle:
        raise UsageError(
            f"the run of {path} cannot go on: {metadata.resume_obstacle}. {_ANOTHER_RUN}"
        )
    if metadata.seed is None or not resume or (config.is_seeded and config.optimizer is None):
        metadata.seed = config.seed
    if config.is_seeded and metadata.seed != config.seed:
        raise UsageError(
            f"{path} is of a run with seed={metadata.seed}, not {config.seed}. Give that seed, or "
            f"none. {_ANOTHER_RUN}"
        )
    if not (resume and metadata.samples and config.data is not None):
        metadata.samples = 0
        metadata.bookmark = None
        metadata.has_first_order = False
        metadata.is_seeded = config.is_seeded
        return
    require_same_data(sequence, metadata.bookmark, _ANOTHER_RUN)
    if sequence:
        return
    own = sampling_of(config.data, metadata)
    if metadata.sampling:
        stored = Sampling(**metadata.sampling)
    else:  # format 1 has only the length
        stored = dataclasses.replace(own, dataset_size=metadata.dataset_size)
    for what, old, new in (
        ("length", stored.dataset_size, own.dataset_size),
        ("shuffle", stored.shuffle, own.shuffle),
        ("generator's seed", _order_seed(stored), _order_seed(own)),
    ):
        if old != new:
            raise UsageError(
                f"data cannot go on where {path} left it: its {what} was {old}, and is now {new}. "
                f"{_ANOTHER_RUN}"
            )
    assert stored.dataset_size
    epoch, offset = divmod(metadata.samples, stored.epoch_size or stored.dataset_size)
    # With `drop_last`, the size of an epoch depends on the batch size, which may have changed.
    epoch_size = own.epoch_size or stored.dataset_size
    metadata.samples = epoch * epoch_size + min(offset, epoch_size)


def _order_seed(sampling: Sampling) -> int | None:
    return sampling.order_seed if sampling.shuffle else None
