"""Every form of a worker's address is parsed, listened at and dialled, or refused."""

import os
import re
import socket
import stat

import pytest

from monarch._runtime.network.addresses import listen, to_dial


def connect(address):
    scheme, _, place = to_dial(address).partition("://")
    if scheme == "tcp":
        host, _, port = place.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port))).close()
    else:
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(re.sub("^@", "\0", place))


def skip_without_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")


@pytest.mark.parametrize(
    ("written", "dialled"),
    [
        ("tcp://node-7.example.org:26600", "tcp://node-7.example.org:26600"),
        (" node7:80\r\n", "tcp://node7:80"),
        ("TCP://10.0.0.1:080", "tcp://10.0.0.1:80"),
        ("tcp://[0:0::1]:80", "tcp://[::1]:80"),
        ("tcp://::1:80", "tcp://[::1]:80"),
        ("[fe80::1%eth0]:80", "tcp://[fe80::1%eth0]:80"),
        ("tcp://public:1@tcp://0.0.0.0:2", "tcp://public:1"),
        ("service<2Fk9>@tcp://public:1@tcp://[::]:fd3", "tcp://public:1"),
        ("service7@ipc:///run/a@b", "ipc:///run/a@b"),
        ("service7:1@0.0.0.0:2", "tcp://service7:1"),
        ("ipc://@name", "ipc://@name"),
    ],
)
def test_every_form_is_normalised(written, dialled):
    assert to_dial(written) == to_dial(dialled) == dialled


def test_relative_paths_and_inproc_names_belong_to_this_process(monkeypatch):
    monkeypatch.chdir("/")
    assert to_dial("ipc://run/socket") == "ipc:///run/socket"
    assert to_dial("inproc://3") == f"ipc://@monarch-inproc-{os.getpid()}-3"


@pytest.mark.parametrize("function", [to_dial, listen])
@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("", "no port"),
        ("tcp://localhost", "no port"),
        ("tcp://[::1]", "no port"),
        ("tcp://localhost:1@", "no port"),
        ("tcp://localhost:65536", "0 to 65535"),
        ("tcp://localhost:²", "0 to 65535"),
        ("tcp://:80", "neither a host name"),
        ("tcp://127.1:80", "neither a host name"),
        ("tcp://a b:80", "neither a host name"),
        ("tcp://a..b:80", "neither a host name"),
        ("http://localhost:80", "expected tcp://"),
        ("tcp://localhost:1@ipc://path", "expected tcp://"),
        ("ipc://", "takes a path"),
        ("ipc:///" + "x" * 107, "limit is 107"),
        ("ipc://a\nb", "line break"),
        ("ipc://a\0b", "does not print"),
        ("inproc://x", "takes a number"),
    ],
)
def test_a_bad_address_is_named_with_its_cause(function, address, cause):
    with pytest.raises(ValueError, match=f"{re.escape(repr(address))}.*{cause}"):
        function(address)


def test_other_refusals():
    with pytest.raises(TypeError, match="is a string"):
        to_dial(("localhost", 80))
    with pytest.raises(NotImplementedError, match=r"tcp://0\.0\.0\.0:80"):
        listen("tcp://*:80")
    for address in ("tcp://localhost:0", "tcp://localhost:fd3"):
        with pytest.raises(ValueError, match="only the worker knows"):
            to_dial(address)


@pytest.mark.parametrize(
    "address",
    ["tcp://127.0.0.1:0", "localhost:0", "tcp://[::1]:0", "inproc://1", "ipc://socket"],
)
def test_the_printed_address_can_be_dialled(address, tmp_path, monkeypatch):
    if "[" in address:
        skip_without_ipv6()
    monkeypatch.chdir(tmp_path)
    listener, printed = listen(address)
    with listener:
        connect(printed)
        listener.accept()[0].close()
        with pytest.raises(OSError, match=f"{re.escape(printed)}.*already in use"):
            listen(printed)


def test_a_pair_binds_its_right_side_and_prints_its_left():
    listener, printed = listen("tcp://public:7@tcp://127.0.0.1:0")
    with listener:
        assert (printed, listener.getsockname()[0]) == ("tcp://public:7", "127.0.0.1")


@pytest.mark.parametrize("wildcard", ["0.0.0.0", "[::]"])
def test_a_wildcard_is_printed_as_the_host_name(wildcard):
    listener, printed = listen(f"tcp://{wildcard}:0@tcp://127.0.0.1:0")
    with listener:
        assert printed == f"tcp://{socket.gethostname()}:{listener.getsockname()[1]}"


def test_a_port_can_be_used_again_at_once():
    listener, printed = listen("tcp://127.0.0.1:0")
    with listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
    listen(printed)[0].close()


def test_an_inherited_socket_is_served_only_if_it_is_bound():
    with socket.socket() as inherited:
        with pytest.raises(OSError, match="not a bound TCP socket"):
            listen(f"tcp://127.0.0.1:fd{inherited.fileno()}")
        inherited.bind(("127.0.0.1", 0))
        listener, printed = listen(f"tcp://127.0.0.1:fd{os.dup(inherited.fileno())}")
        with listener:
            assert printed == f"tcp://127.0.0.1:{inherited.getsockname()[1]}"
            connect(printed)
    with pytest.raises(OSError, match=r"fd999999.*Bad file descriptor"):
        listen("tcp://127.0.0.1:fd999999")


def test_a_socket_file_is_private_and_replaces_only_a_stale_one(tmp_path):
    path = tmp_path / "s"
    for _ in range(2):
        listen(f"ipc://{path}")[0].close()
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.unlink()
    path.write_text("data")
    with pytest.raises(FileExistsError, match="not a socket"):
        listen(f"ipc://{path}")
    assert path.read_text() == "data"
