"""Where a run is in its random numbers and its data, and whether another can go on from there."""

import dataclasses
from pathlib import Path
from typing import Any

from monarch._base.errors import UsageError
from monarch._training.sampling import Sampling
from monarch.parallel._config import TrainerConfig
from monarch.parallel._rank.state.sharded import Catalog

_ANOTHER_RUN = "To begin another run from the checkpoint's state, give load resume=False"


def sampling_of(loader: Any, catalog: Catalog) -> Sampling:
    """The order of format 1 knows neither of a loader's generators nor of `drop_last`."""
    assert catalog.seed is not None
    own = Sampling.of_loader(loader, catalog.seed, seed_wins=catalog.is_seeded)
    return Sampling(own.seed, own.dataset_size, own.shuffle) if catalog.has_first_order else own


def note_position(catalog: Catalog, config: TrainerConfig, samples: int) -> None:
    catalog.samples = samples
    if config.data is not None:
        sampling = sampling_of(config.data, catalog)
        catalog.dataset_size, catalog.sampling = sampling.dataset_size, dataclasses.asdict(sampling)


def go_on_from(catalog: Catalog, config: TrainerConfig, path: Path, resume: bool) -> None:
    """Leaves in a checkpoint's catalog the seed and the position that this trainer is to have."""
    if catalog.seed is None or not resume or (config.is_seeded and config.optimizer is None):
        catalog.seed = config.seed
    if config.is_seeded and catalog.seed != config.seed:
        raise UsageError(
            f"{path} is of a run with seed={catalog.seed}, not {config.seed}. Give that seed, or "
            f"none. {_ANOTHER_RUN}"
        )
    if not (resume and catalog.samples and config.data is not None):
        catalog.samples, catalog.has_first_order, catalog.is_seeded = 0, False, config.is_seeded
        return
    now = sampling_of(config.data, catalog)
    then = dataclasses.replace(now, dataset_size=catalog.dataset_size)  # all that format 1 has
    then = Sampling(**catalog.sampling) if catalog.sampling else then
    for what, old, new in (
        ("length", then.dataset_size, now.dataset_size),
        ("shuffle", then.shuffle, now.shuffle),
        ("generator's seed", _order_seed(then), _order_seed(now)),
    ):
        if old != new:
            raise UsageError(
                f"data cannot go on where {path} left it: its {what} was {old}, and is now {new}. "
                f"{_ANOTHER_RUN}"
            )
    assert then.dataset_size
    epoch, offset = divmod(catalog.samples, then.epoch_size or then.dataset_size)
    epoch_size = now.epoch_size or then.dataset_size  # with drop_last, it depends on the batch size
    catalog.samples = epoch * epoch_size + min(offset, epoch_size)


def _order_seed(sampling: Sampling) -> int | None:
    return sampling.order_seed if sampling.shuffle else None
