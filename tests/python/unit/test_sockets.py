"""The shared `listen` and `bind` give sockets of the right family, and leak none on failure."""

import errno
import os
import socket

import pytest

from monarch._base import sockets


def test_a_listener_takes_connections_at_a_free_port():
    with sockets.listen("127.0.0.1", 0) as listener:
        socket.create_connection(listener.getsockname()).close()


def test_no_host_means_every_interface_of_both_families():
    with sockets.bind("", 0) as bound:
        assert bound.getsockname()[0] == sockets.wildcard_host().strip("[]")
        if socket.has_dualstack_ipv6():
            assert not bound.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)


def test_only_the_given_options_are_set():
    with sockets.bind("127.0.0.1", 0, [socket.SO_REUSEPORT]) as bound:
        assert bound.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT)
        assert not bound.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR)


def test_a_port_that_is_taken_raises_and_leaves_no_descriptor():
    with sockets.listen("127.0.0.1", 0) as listener:
        before = set(os.listdir("/proc/self/fd"))
        with pytest.raises(OSError) as caught:
            sockets.listen(*listener.getsockname())
        assert caught.value.errno == errno.EADDRINUSE
        assert set(os.listdir("/proc/self/fd")) <= before
