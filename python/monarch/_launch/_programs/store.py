"""This program serves torch's store on an inherited socket, so that it outlives any one rank."""

import os
import signal
import sys
from typing import NoReturn


def serve(listener: int) -> NoReturn:
    # A scheduler signals every process, and the ranks may need the store to save their state.
    for name in "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2":
        signal.signal(signal.Signals[name], signal.SIG_IGN)

    import socket

    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    with socket.socket(fileno=os.dup(listener)) as bound:
        host, port = bound.getsockname()[:2]
    host = "localhost" if host in ("::", "0.0.0.0") else host
    _store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener)
    while True:
        signal.pause()


if __name__ == "__main__":
    serve(int(sys.argv[1]))
