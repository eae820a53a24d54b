"""This module forwards a port to one pod's worker, for a script outside the cluster.

The tunnel has a process and a session of its own, so that a busy or suspended script loses no host.
"""

import contextlib
import copy
import os
import pickle
import select
import socket
import subprocess
import sys
import threading
import time
from typing import Any

from monarch.job import _processes
from monarch.job.kubernetes._api import credentials, url_of
from monarch.job.kubernetes._config import KubeConfig, configuration, library
from monarch.job.kubernetes._pods import PodWorker

_START_S = 60
_PARENT_CHECK_S = 0.1
_CHUNK_BYTES = 256 << 10
_READY = "ready"


class Tunnel:
    """A tunnel is a local address that leads to a worker. It ends with this process."""

    def __init__(self, config: KubeConfig, namespace: str, worker: PodWorker) -> None:
        name = f"monarch-tunnel-{os.urandom(8).hex()}"
        self.address = f"ipc://@{name}"
        self.worker = worker
        arguments = pickle.dumps((name, _portable(config), namespace, worker))
        self._process = _processes.start_detached(
            [sys.executable, "-c", f"import {__name__} as tunnel; tunnel.serve({os.getpid()})"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None,
            cwd="/",
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        assert self._process.stdin and self._process.stdout
        try:
            with self._process.stdin as pipe:
                pipe.write(arguments)
            with self._process.stdout as pipe:
                answer = f"no answer in {_START_S} s"
                if select.select([pipe], [], [], _START_S)[0]:
                    answer = pipe.readline().decode().strip() or "its process has ended"
            if answer != _READY:
                raise RuntimeError(f"cannot forward a port to pod {worker.pod}: {answer}")
        except BaseException:
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def _portable(config: KubeConfig) -> bytes:
    """Pickles `config`. One without a file takes its credentials, and the hook that renews them."""
    import cloudpickle

    if config.path:
        return pickle.dumps(config)
    settings = copy.copy(configuration(config))
    credentials(settings)
    settings.logger_stream_handler = settings.logger_file_handler = None
    with contextlib.suppress(TypeError, pickle.PicklingError):
        return bytes(cloudpickle.dumps(settings))
    settings.refresh_api_key_hook = None
    return pickle.dumps(settings)


def serve(parent: int) -> None:
    """Runs the tunnel. The main thread only watches the script, so nothing can delay its end."""
    threading.excepthook = lambda failure: None  # the client's threads raise on each reset
    threading.Thread(target=_listen, args=pickle.load(sys.stdin.buffer), daemon=True).start()
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_S)


def _listen(name: str, portable: bytes, namespace: str, worker: PodWorker) -> None:
    def dial() -> Any:
        url = url_of(settings, namespace, f"pods/{worker.pod}/portforward?ports={worker.port}")
        forward = library().stream.ws_client.portforward_call(
            settings, "GET", url, headers=credentials(settings), query_params=query
        )
        return forward.socket(worker.port)

    def carry(near: socket.socket) -> None:
        # After a failure the runtime dials again, and reports the host if that does not help.
        with near, contextlib.suppress(Exception), contextlib.closing(dial()) as far:
            threading.Thread(target=_pump, args=(far, near), daemon=True).start()
            _pump(near, far)

    try:
        query = [("ports", str(worker.port))]
        settings = pickle.loads(portable)
        if isinstance(settings, KubeConfig):
            settings = configuration(settings)
        dial().close()
        listener = socket.create_server(f"\0{name}", family=socket.AF_UNIX)
    except Exception as error:
        print(" ".join(str(getattr(error, "reason", error)).split()), flush=True)
        return
    print(_READY, flush=True)
    while True:
        connection, _ = listener.accept()
        threading.Thread(target=carry, args=(connection,), daemon=True).start()


def _pump(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(_CHUNK_BYTES):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
