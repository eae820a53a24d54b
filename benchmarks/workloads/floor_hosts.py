"""The work between hosts with no runtime at all."""

import subprocess
import tempfile
from pathlib import Path

import clusters
import tasks
from namespaces import Namespace, Network
from sampling import Samples, time_calls

SOURCE = Path(__file__).with_name("tls_stream.c")
PROGRAM = Path(tempfile.gettempdir()) / "tls_stream"


def stream(role: str, receiver: Namespace) -> list[str]:
    return [str(PROGRAM), role, receiver.address, str(clusters.PORT), str(tasks.TENSOR_BYTES)]


def start_receiver(network: Network) -> None:
    subprocess.run(["cc", "-O2", "-o", PROGRAM, SOURCE, "-lssl", "-lcrypto"], check=True)
    clusters.serve(network.hosts, lambda host: stream("receive", host))


def remote_tensor(network: Network) -> Samples:
    command = stream("send", network.hosts[0])
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as sender:

        def call(i: int) -> bytes:
            assert sender.stdin is not None and sender.stdout is not None
            sender.stdin.write(stamp(i))
            return sender.stdout.read(1)

        return clusters.crossing(network, tasks.TENSOR_BYTES, lambda: time_calls(call, stamp))


def stamp(i: int) -> bytes:
    return bytes([i % 256])


if __name__ == "__main__":
    clusters.main(globals(), start_receiver)
