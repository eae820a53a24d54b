"""This module has the actor that passes orders down to some replicas, and their answers up."""

from dataclasses import dataclass

from monarch._native import Relay
from monarch._runtime.serialization.pickling import PickledValue
from monarch.actor import Actor, Channel, Port, endpoint
from monarch.ft._protocol import RankPorts, Route, SupervisorInterface, deliver


@dataclass
class RelayConfig:
    """A `RelayConfig` has the arguments of the native `Relay`, which explains them."""

    relay_id: int
    ranks: int
    heartbeat_interval: float
    relay_interval: float


@dataclass
class Attach:
    """An `Attach` puts a replica behind the relay, which tells its ranks of their new route."""

    replica_id: int
    ports: list[RankPorts]
    route_number: int


@dataclass
class Detach:
    """A `Detach` says that a replica has gone."""

    replica_id: int


#: A rank sends its feedback as bytes. The supervisor sends the rest, of which the tuple has encoded
#: parcels and the task that they bring.
RelayMessage = bytes | tuple[bytes, PickledValue | None] | Attach | Detach


class RelayActor(Actor):
    """A `RelayActor` runs a native `Relay`, in a proc of its own on a host of its replicas."""

    def __init__(self, config: RelayConfig, supervisor: SupervisorInterface) -> None:
        self._relay = Relay(**vars(config))
        self._supervisor = supervisor
        self._port, self._messages = Channel[RelayMessage].open()
        self._port.return_undeliverable = False  # for whoever is given it
        self._ports: dict[int, list[RankPorts]] = {}  # by the replica's id

    @endpoint
    def port(self) -> Port[RelayMessage]:
        return self._port

    @endpoint
    def run(self) -> None:
        """Relays until the proc is killed."""
        next_message = self._messages.recv()
        while True:
            try:
                message = next_message.get(timeout=self._relay.seconds_until_due())
            except TimeoutError:
                pass
            else:
                self._take(message)
                next_message = self._messages.recv()
            if feedback := self._relay.flush():
                self._supervisor.feed_back.broadcast(feedback)

    def _take(self, message: RelayMessage) -> None:
        match message:
            case bytes():
                self._relay.receive(message)
            case Attach(replica_id, ports, route_number):
                self._relay.attach(replica_id)
                self._ports[replica_id] = ports
                for each in ports:
                    each.notices.send(Route(route_number, self._port))
            case Detach(replica_id):
                self._relay.detach(replica_id)
                self._ports.pop(replica_id, None)
            case (parcels, task):
                deliver(self._relay.expect(parcels), task, self._ports)
