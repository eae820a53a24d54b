"""This module makes all ranks of a run agree on the order of its samples.

Scripts may seed each replica and rank in another way, or not at all. So the replica that starts the
run chooses the order, which from then on travels with the state.
"""

import dataclasses
from typing import Any

import torch
import torch.distributed as dist

from monarch._base.checks import check_int
from monarch._base.errors import UsageError
from monarch._training.checkpoint.paths import Location
from monarch._training.data.batch_sequence import require_same_data
from monarch._training.data.loaders import loader_of, sequence_of
from monarch._training.data.sampling import Prefetcher, Sampling
from monarch.ft._protocol import RankConfig


class SharedSampling:
    """A `SharedSampling` has the `Sampling` that this rank's script asks for, and the run's.

    It is made from the arguments of `steps`. The run's is `agreed`, which is there after `choose`,
    `resume` or `adopt`.
    """

    agreed: Sampling

    def __init__(
        self,
        rank_config: RankConfig,
        global_batch: int,
        data: Any,
        dataset_size: int | None,
        shuffle: bool | None,
        seed: int | None,
        round_steps: int,
    ) -> None:
        self.prefetcher: Prefetcher | None = None
        self._rank_config = rank_config
        self._global_batch = global_batch
        self._seed = None if seed is None else check_int("seed", seed, 0, 2**64 - 1)
        self._loader = None if data is None else loader_of(data, global_batch)
        #: The loader's own batches, if it has a stream or a sampler.
        self.sequence = None if self._loader is None else sequence_of(self._loader, round_steps)
        if self.sequence:
            if shuffle is not None or dataset_size is not None:
                raise UsageError("a stream or a sampler has its own order: give no shuffle or size")
            self.sequence.identify(dist.group.WORLD)
        if self._loader is None:
            if shuffle and dataset_size is None:
                raise UsageError("shuffle needs a dataset_size, or data")
            size = None if dataset_size is None else check_int("dataset_size", dataset_size)
            own = Sampling(self._seed or 0, size, False)
        else:
            own = Sampling.of_loader(
                self._loader, self._seed or 0, seed_wins=seed is not None, batch_size=global_batch
            )
            if dataset_size not in (None, own.dataset_size):
                raise UsageError(
                    f"dataset_size is {dataset_size}, but data has {own.dataset_size} samples"
                )
        self._own = own if shuffle is None else dataclasses.replace(own, shuffle=bool(shuffle))
        #: What the script that began the run asked of its loader, and in which run and replica.
        self._origin: dict[str, Any] = {}

    def __str__(self) -> str:
        """Describes what all replicas must have in common."""
        own = self._own
        if self.sequence:
            identity = ", ".join(f"{name}={each}" for name, each in self.sequence.identity.items())
            return f"seed={self._seed}, data with {identity}"
        return (
            f"global_batch={self._global_batch}, seed={self._seed}, shuffle={own.shuffle}, "
            f"dataset_size={own.dataset_size}, drop_last={own.epoch_size is not None}"
        )

    def choose(self) -> None:
        """Takes rank 0's sampling for a new run. All ranks of the replica must call it."""
        seed = torch.initial_seed() if self._seed is None else self._seed
        own = dataclasses.asdict(self._own) | {"seed": seed}
        self._adopt_from_rank_0({"sampling": own, "origin": self._as_origin()})

    def resume(self, manifest: dict[str, Any], checkpoint: Location) -> None:
        """Takes a checkpoint's sampling, and raises if the script asks for another.

        All ranks of the replica must call it.
        """
        stored, bookmark = dict(manifest["sampling"]), manifest.get("bookmark")
        require_same_data(self.sequence, bookmark, "Use that data, or another checkpoint_dir")
        # Format 1 knew neither generators nor drop_last, and its runs keep their order.
        origin = manifest.get("origin") or self._as_origin()
        pairs = {
            "global_batch": (stored.pop("global_batch"), self._global_batch),
            "seed": (stored["seed"], stored["seed"] if self._seed is None else self._seed),
            "dataset_size": (stored["dataset_size"], self._own.dataset_size),
            "shuffle": (stored["shuffle"], self._own.shuffle),
            "drop_last": (origin["drop_last"], self._as_origin()["drop_last"]),
        }
        for name, (was, value) in pairs.items():
            if was != value:
                raise UsageError(
                    f"{checkpoint} was trained with {name}={was}, not {value}, so going on "
                    "would skip or repeat samples. Use that, or another checkpoint_dir"
                )
        self._adopt_from_rank_0({"sampling": stored, "origin": origin, "bookmark": bookmark})

    def record(self, step: int) -> dict[str, Any]:
        """Returns the agreed sampling in plain values, for a manifest and for `adopt`."""
        return {
            "sampling": dataclasses.asdict(self.agreed),
            "origin": self._origin,
            "bookmark": self.sequence.bookmark(step) if self.sequence else None,
        }

    def adopt(self, record: dict[str, Any]) -> None:
        self._require_same_generator(record["origin"])
        self.agreed = Sampling(**record["sampling"])
        self._origin = record["origin"]
        if self.sequence:
            self.sequence.restart(self.agreed, record.get("bookmark"))
        elif self._loader is not None:
            self.prefetcher = Prefetcher(self._loader, self.agreed)

    def close(self) -> None:
        """Ends the loader's workers. A `record` still has the place in the data."""
        self.prefetcher = None
        if self.sequence and hasattr(self, "agreed"):
            self.sequence.restart(self.agreed, self.sequence.bookmark())

    def _adopt_from_rank_0(self, record: dict[str, Any]) -> None:
        records = [record]
        dist.broadcast_object_list(records, src=0, device=torch.device("cpu"))
        self.adopt(records[0])

    def _as_origin(self) -> dict[str, Any]:
        return {
            "run": self._rank_config.options.run_id,
            "replica": self._rank_config.index,
            "generator": self._own.order_seed,
            "drop_last": self._own.epoch_size is not None,
        }

    def _require_same_generator(self, origin: dict[str, Any]) -> None:
        """Raises if the loader's generator has another seed than in the run that is resumed.

        Only the rank whose generator was chosen in that run can tell, since the others' may have
        been different all along.
        """
        own = self._as_origin()
        if dist.get_rank() or origin["replica"] != own["replica"] or origin["run"] == own["run"]:
            return
        was, seed = origin["generator"], own["generator"]
        if None not in (was, seed) and was != seed:
            raise UsageError(
                f"the checkpoint was trained with the seed {was} in its DataLoader's generator, "
                f"not {seed}, so going on would skip or repeat samples. Use that seed, no "
                "generator, or another checkpoint_dir"
            )
