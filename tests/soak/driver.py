"""The driver is a long-lived actor that owns episodes, and sends messages in those of others."""

import traceback

import resources
from checks import Violation, expect
from episode import Episode
from traffic import Burst

from monarch.actor import Actor, concurrent_endpoint, endpoint


class Owner:
    def __init__(self, seed, folder):
        self.seed, self.folder = seed, folder
        self.playing, self.strays = {}, []

    async def play(self, index, peer, *arguments, kind=Episode):
        episode = kind(self.seed, index, self.folder, peer, *arguments)
        self.playing[episode.name] = episode
        try:
            return await episode.play()
        except Exception as error:
            problem = error if isinstance(error, Violation) else traceback.format_exc()
            lines = f"episode {episode.name}: {problem}", "; ".join(episode.steps), *episode.reports
            raise Violation("\n  ".join(lines)) from None
        finally:
            del self.playing[episode.name]

    def notice(self, failure):
        if episode := self.playing.get(failure.mesh_name.partition("-")[0]):
            episode.failed(failure)
        elif failure.mesh_name != "root":  # that is a broadcast coming back from a dead rank
            self.strays.append(failure.report())
        return True

    def rest(self):
        """Between episodes. Returns what this process holds."""
        expect(not self.strays, f"failures that came late or had no fault: {self.strays}")
        return resources.own_usage()


class Driver(Actor):
    def __init__(self, seed, folder):
        self.owner = Owner(seed, folder)

    def __supervise__(self, failure):
        return self.owner.notice(failure)

    def _handle_undeliverable_message(self, message):
        return True

    @concurrent_endpoint
    async def play(self, index, peer):
        return await self.owner.play(index, peer)

    @concurrent_endpoint
    async def burst(self, *args):
        return await Burst(*args).finish()

    @endpoint
    async def rest(self):
        return self.owner.rest()
