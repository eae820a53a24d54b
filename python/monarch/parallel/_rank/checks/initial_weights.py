"""This module checks that the ranks which hold copies of a weight have built the same values.

Each rank builds the model by itself from one seed, and nothing is broadcast. So a builder that
draws from an unseeded source would leave the copies different for the whole run.
"""

from monarch._base.errors import UsageError
from monarch._groups.groups import gather
from monarch._training.tensor_tree import checksum
from monarch.parallel._rank.engine import TrainingEngine

_COMPARED_ROWS = 4


def require_equal_copies(engine: TrainingEngine) -> None:
    own = {}
    for name, shard in engine.partition.shards.items():
        pieces = engine.layout.sharding(name).pieces(engine.rank)
        extent = tuple((*piece.offset, *piece.size) for piece in pieces)
        own[name, extent] = checksum(shard[:_COMPARED_ROWS] if shard.dim() else shard)
    for checksums in gather(engine.world, own):
        for key in sorted(own.keys() & checksums.keys()):
            if own[key] != checksums[key]:
                raise UsageError(
                    f"build_model has given {key[0]} other values on another rank. It must draw "
                    "only from the global generators, which have the run's seed, or from one that "
                    "it seeds with a constant. Any file that it loads must be the same on all hosts"
                )
