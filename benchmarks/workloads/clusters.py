"""How a workload between hosts runs: as the controller of a network that is made for it."""

import json
import os
import pickle
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import namespaces
from namespaces import Namespace, Network
from sampling import Samples

PORT = 26600
POLL_INTERVAL_S = 0.02


def serve(namespaces: Sequence[Namespace], command: Callable[[Namespace], list[str]]) -> None:
    """Starts `command(namespace)` in each namespace, and waits until all listen on `PORT`."""
    servers = [namespace.start(command(namespace)) for namespace in namespaces]
    for namespace, server in zip(namespaces, servers, strict=True):
        while PORT not in namespace.listening_ports():
            if server.poll() is not None:
                raise RuntimeError(f"the server on {namespace.name} ended with {server.returncode}")
            time.sleep(POLL_INTERVAL_S)


def crossing(network: Network, bytes_each: int, measure: Callable[[], Samples]) -> Samples:
    """`measure()`, which must send `bytes_each` out of the controller for each sample."""
    before = network.controller.bytes_sent()
    samples = measure()
    if (sent := network.controller.bytes_sent() - before) < bytes_each * len(samples):
        raise AssertionError(f"only {sent} bytes crossed the network for {len(samples)} calls")
    return samples


def main(workloads: dict[str, Any], prepare: Callable[[Network], None]) -> None:
    """Like `sampling.main`, but the work `name-8` is `name(network)` with 8 hosts, not one.

    After `prepare` has started the servers, this script runs again in the controller's namespace.
    """
    work, output = sys.argv[1:]
    function, _, hosts = work.partition("-")
    if pickled := os.environ.pop("BENCH_NETWORK", None):
        samples = workloads[function](pickle.loads(bytes.fromhex(pickled)))
        with open(output, "w") as file:
            json.dump(samples, file)
        os._exit(0)  # leaving the network ends every process
    with namespaces.network(int(hosts or 1)) as network:
        prepare(network)
        environment = os.environ | {"BENCH_NETWORK": pickle.dumps(network).hex()}
        sys.exit(network.controller.start([sys.executable, *sys.argv], env=environment).wait())
