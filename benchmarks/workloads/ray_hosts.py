"""The workloads between hosts on Ray. The controller's namespace is the head node."""

import socket
import sys
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import clusters
import tasks
from namespaces import Network
from sampling import Samples, check, time_calls


class Worker:
    def echo(self, value: Any) -> Any:
        return value

    def add_ends(self, tensor: Any) -> float:
        return tasks.add_ends(tensor)

    def host_name(self) -> str:
        return socket.gethostname()


def head_address(network: Network) -> str:
    return f"{network.controller.address}:{clusters.PORT}"


def start_nodes(network: Network) -> None:
    program = [sys.executable, "-m", "ray.scripts.scripts"]
    network.controller.run(*program, "get-auth-token", "--generate")  # into the run's own HOME
    start = [*program, "start", "--disable-usage-stats"]
    as_head = ["--head", f"--port={clusters.PORT}", "--include-dashboard=false"]
    for namespace in (network.controller, *network.hosts):
        role = (
            as_head if namespace is network.controller else [f"--address={head_address(network)}"]
        )
        check(namespace.start([*start, *role, f"--node-ip-address={namespace.address}"]).wait(), 0)


def spawn(network: Network) -> Any:
    (host,) = network.hosts
    here = network.controller.address
    ray.init(address=head_address(network), _node_ip_address=here, log_to_driver=False)
    (node,) = (node for node in ray.nodes() if node["NodeManagerAddress"] == host.address)
    pinned = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    worker = ray.remote(enable_task_events=False, scheduling_strategy=pinned)(Worker).remote()
    check(ray.get(worker.host_name.remote()), host.name)
    return worker


def remote_small(network: Network) -> Samples:
    worker = spawn(network)
    return clusters.crossing(
        network,
        tasks.PACKET_BYTES_MIN,
        lambda: time_calls(lambda i: ray.get(worker.echo.remote(i))),
    )


def remote_tensor(network: Network) -> Samples:
    worker = spawn(network)
    return clusters.crossing(
        network,
        tasks.TENSOR_BYTES,
        lambda: tasks.time_tensor_calls(lambda value: ray.get(worker.add_ends.remote(value))),
    )


if __name__ == "__main__":
    clusters.main(globals(), start_nodes)
