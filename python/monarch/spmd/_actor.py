"""This module defines the actor that runs a script written for torchrun."""

import contextvars
import queue

from monarch._runtime import main_thread
from monarch._torchrun import master_port as port_reservation
from monarch.actor import Actor, ActorError, Port, current_rank, delay_preemption, endpoint
from monarch.spmd import _elastic, _script
from monarch.tools.network import AddrType


class SPMDActor(Actor):
    """This actor is one rank of a torchrun script.

    The last dimension of its mesh counts the ranks of one node.
    """

    def __init__(self) -> None:
        point = current_rank()
        if not len(point):
            raise ValueError('SPMDActor needs a mesh with a dimension, such as {"gpus": 1}')
        self._point = point
        self.rank = point.rank
        self.world_size = point.extent.nelements
        self.nproc_per_node = self.local_world_size = point.extent.sizes[-1]
        self.group_rank, self.local_rank = divmod(self.rank, self.local_world_size)
        self.group_world_size = self.world_size // self.local_world_size
        self._reserved_port: int | None = None

    @endpoint
    def get_host_port(self, use_ipaddr: AddrType | None = None) -> tuple[str, int]:
        """Returns this host's name or address, and a free port that it reserves for the store."""
        _elastic.check_arguments(None, None, use_ipaddr)
        address = _elastic.master_address(use_ipaddr, is_local=False)
        self._reserved_port = port_reservation.reserve()
        return address, self._reserved_port

    @endpoint
    def setup_env(self, master_addr: str, master_port: int) -> None:
        self._set_variables(master_addr, master_port)

    @endpoint(explicit_response_port=True)
    def main(
        self, port: Port[bool], master_addr: str, master_port: int, script_args: list[str]
    ) -> None:
        """Runs `["train.py", ...]` or `["-m", "train", ...]` as `__main__`, and answers True."""
        ended: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        variables = contextvars.copy_context()
        with delay_preemption():  # until the answer is on its way
            try:
                _script.check(script_args)
                self._set_variables(master_addr, master_port)
                main_thread.submit(lambda: ended.put(variables.run(_script.run, script_args)))
                failure = ended.get()
            except Exception as error:
                failure = error
            if failure:
                port.exception(ActorError(failure, f"The script failed on rank {self.rank}."))
            else:
                port.send(True)

    def _set_variables(self, master_addr: str, master_port: int) -> None:
        _elastic.check_arguments(master_addr, master_port, None)
        is_reserved = int(master_port) == self._reserved_port
        _elastic.set_variables(self._point, master_addr, int(master_port), is_reserved)
