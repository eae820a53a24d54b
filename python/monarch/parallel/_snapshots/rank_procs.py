"""This module starts, watches and ends the procs of a trainer's ranks, on hosts of its choice."""

from collections.abc import Sequence

from monarch import ft
from monarch._runtime.code import record
from monarch.actor import Actor, Future, HostMesh, ProcMesh, endpoint
from monarch.parallel._snapshots.liveness import Liveness

_PRELOAD = ["torch", "monarch.parallel"]


class RanksLost(Exception):
    """A rank has died, has frozen or cannot reach the others, so all must be replaced."""

    def __init__(self, cause: object, bad_links: Sequence[tuple[int, int]] = ()) -> None:
        super().__init__(cause)
        #: Each is a rank, and another that it could not reach although that one lives.
        self.bad_links = bad_links


class Pulse(Actor):
    """A `Pulse` answers as long as its proc runs Python, however busy the rank there is."""

    @endpoint
    def ping(self) -> bool:
        return True


def kill(procs: ProcMesh) -> Future[None]:
    """Kills the procs. The future ends once they are gone, or their host has been reported lost."""
    procs._kill()
    return procs.stop()


class RankProcs:
    """`RankProcs` has a mesh on each host that has ranks. All run the code that the first did."""

    def __init__(self, options: ft.Options) -> None:
        self._options = options
        self._code = record.begin_record(options.preload, is_for_replicas=True)
        self.meshes: list[ProcMesh] = []
        self._pulses: list[Liveness] = []

    def start(self, hosts: Sequence[HostMesh]) -> None:
        assert not self.meshes
        preload = [*_PRELOAD, *self._options.preload]
        for number, host in enumerate(hosts):
            name = f"trainer{number}" if len(hosts) > 1 else "trainer"
            procs = host._for_replicas(self._code).spawn_procs(
                self._options.per_host, name=name, preload=preload
            )
            self.meshes = [*self.meshes, procs]
            self._pulses.append(Liveness(procs.spawn("pulse", Pulse).ping.call))

    def poll(self, is_starting: bool) -> None:
        """Raises `RanksLost` for a proc that is frozen, and `SupervisionError` for a dead one."""
        limit = self._options.startup_timeout if is_starting else self._options.progress_timeout
        for number, pulse in enumerate(self._pulses):
            if limit and pulse.poll() > limit:
                raise RanksLost(f"a proc of its mesh {number} did not answer for {limit:g} s")

    def abort(self) -> None:
        """Kills the procs, and leaves the rest to `end`. Any thread."""
        for procs in self.meshes:
            procs._kill()

    def end(self) -> list[Future[None]]:
        meshes, self.meshes, self._pulses = self.meshes, [], []
        return [*map(kill, meshes)]

    def close(self) -> None:
        record.drop(self._code)
