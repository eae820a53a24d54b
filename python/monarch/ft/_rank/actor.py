"""This module has the actor that the supervisor spawns on each proc of a replica."""

from monarch._runtime.serialization.pickling import PickledValue
from monarch.actor import Actor, endpoint
from monarch.ft._protocol import RankConfig


class RankActor(Actor):
    """A `RankActor` runs the user's function in one call, whose failure is the replica's death."""

    @endpoint
    def train(self, rank_config: RankConfig, function: PickledValue) -> None:
        from monarch.ft._rank.main import main  # imports torch, which the supervisor does without

        main(rank_config, function)
