"""Many hosts on one machine: namespaces joined by a bridge, with faults to inflict on them.

    with namespaces.network(hosts=2) as network:
        worker = network.hosts[0].start(["python", "worker.py"])
        network.set_loss(percent=1)
        network.controller.start(["python", "controller.py"]).wait()

Each host has its own network, host name, /etc/hosts and /dev/shm. Other files and process ids are
the machine's. The bridge is in a namespace too, so no packet can leave. When the block ends or this
process dies, every process in a namespace is killed and the namespaces vanish.

Needs util-linux, iproute2, nftables (for loss and partitions), and root or user namespaces.
"""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HOSTS_MAX = 64
INTERFACE = "eth0"
_PREFIX = "10.77.0."
_SUBNET = f"{_PREFIX}0/24"
_SEGMENTS_MAX = 65535  # the kernel's default for one offloaded packet

# Keeps a host's namespaces until its input closes, then kills whatever else is in them.
_HOLDER = """
hostname "$1" && mount --bind "$2" /etc/hosts && mount -t tmpfs tmpfs /dev/shm && echo || exit
read _
found=yes
while [ $found ]; do
  found=
  for p in /proc/[0-9]*; do
    [ $p != /proc/$$ ] && [ $p/ns/net -ef /proc/$$/ns/net ] && kill -9 ${p#/proc/} && found=yes
  done 2>/dev/null
done
"""


@dataclass(frozen=True)
class Namespace:
    """One machine of the network."""

    name: str  # its host name, which every namespace can resolve
    address: str
    holder_pid: int

    def start(
        self, command: Sequence[str], cwd: str | Path = ".", **options: Any
    ) -> subprocess.Popen[Any]:
        """`Popen` in this namespace. The result's pid is that of `command` itself."""
        enter = _enter(self.holder_pid, "--net", "--uts", "--mount")
        return subprocess.Popen([*enter, "env", "-C", os.path.abspath(cwd), *command], **options)

    def run(self, *command: str, input: str = "") -> str:
        """The output of `command`, which must succeed. It may be one of root's tools."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
        process = self.start(command, "/", text=True, env=environment, **pipes)
        output, errors = process.communicate(input)
        if process.returncode != 0:
            raise RuntimeError(f"`{' '.join(command)}` failed on {self.name}: {errors.strip()}")
        return str(output)

    def pids(self) -> list[int]:
        """Every live process that was started here, and their descendants."""
        ours, found = os.readlink(f"/proc/{self.holder_pid}/ns/net"), []
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
            with suppress(OSError):
                if pid != self.holder_pid and os.readlink(f"/proc/{pid}/ns/net") == ours:
                    found.append(pid)
        return found

    def kill(self) -> None:
        """Kills every process here. Peers see sockets close; partition first for a silent death."""
        while pids := self.pids():
            for number in signal.SIGSTOP, signal.SIGKILL:  # so that none sees another die
                for pid in pids:
                    with suppress(ProcessLookupError):
                        os.kill(pid, number)

    def bytes_sent(self) -> int:
        """To other namespaces so far, with headers."""
        counters = Path(f"/proc/{self.holder_pid}/net/dev").read_text()
        return int(counters.partition(f"{INTERFACE}:")[2].split()[8])

    def listening_ports(self) -> set[int]:
        lines = self.run("ss", "-Htnl").splitlines()
        return {_endpoint(line.split()[3])[1] for line in lines}

    def connections(self) -> list[tuple[str, int]]:
        """The far address and port of each established TCP connection with another namespace."""
        return sorted(_endpoint(line.split()[3]) for line in self._select_connections())

    def reset_connections(self) -> int:
        """Ends all `connections`, and counts them. This end gets ECONNABORTED, and the far one RST.

        On a kernel without CONFIG_INET_DIAG_DESTROY the count is 0.
        """
        return len(self._select_connections("--kill"))

    def _select_connections(self, *flags: str) -> list[str]:
        others = f"dst {_SUBNET} and not dst {self.address}"
        return self.run("ss", "-Htn", *flags, "state", "established", others).splitlines()


@dataclass(frozen=True)
class Network:
    """It can be pickled, so that a script in one of its namespaces can inflict faults too."""

    controller: Namespace
    hosts: tuple[Namespace, ...]
    switch: Namespace  # has the bridge, and no address

    def set_loss(self, percent: float) -> None:
        """Drops that share of the packets between any two namespaces, in each direction."""
        # With segmentation offload, dozens of packets would cross the bridge as one.
        segments = str(1 if percent else _SEGMENTS_MAX)
        for namespace in (self.controller, *self.hosts):
            namespace.run("ip", "link", "set", INTERFACE, "gso_max_segs", segments)
        rule = f"numgen random mod 1000000 < {round(percent * 10_000)} " if percent < 100 else ""
        self._filter("loss", f"{rule}counter drop", replace=True)

    def packets_lost(self) -> int:
        """Since the last `set_loss`."""
        rules = self.switch.run("nft", "list", "chain", "bridge", "faults", "loss")
        return int(rules.partition("counter packets")[2].split()[0])

    def partition(self, namespaces: Iterable[Namespace]) -> None:
        """Silently drops all between `namespaces` and the rest. Partitions add up until `heal`."""
        inside = f"{{ {', '.join(namespace.address for namespace in namespaces)} }}"
        self._filter(
            "partitions",
            f"ip saddr {inside} ip daddr != {inside} drop",
            f"ip saddr != {inside} ip daddr {inside} drop",
            replace=False,
        )

    def cut_link(self, one: Namespace, other: Namespace) -> None:
        """Silently drops all between these two alone, until `heal`."""
        pair = f"{{ {one.address}, {other.address} }}"
        self._filter("partitions", f"ip saddr {pair} ip daddr {pair} drop", replace=False)

    def heal(self) -> None:
        """Ends every partition. Packet loss stays."""
        self._filter("partitions", replace=True)

    def _filter(self, name: str, *rules: str, replace: bool) -> None:
        chain = f"bridge faults {name}"
        script = [
            "add table bridge faults",
            f"add chain {chain} {{ type filter hook forward priority 0; }}",
            f"flush chain {chain}" if replace else "",
            *(f"add rule {chain} {rule}" for rule in rules),
        ]
        self.switch.run("nft", "-f", "-", input="\n".join(script) + "\n")


@contextmanager
def network(hosts: int) -> Iterator[Network]:
    """Namespaces named controller, host0, host1 and so on."""
    if not 1 <= hosts <= HOSTS_MAX:
        raise ValueError(f"a network has 1 to {HOSTS_MAX} hosts, not {hosts}")
    addresses = {"controller": f"{_PREFIX}1"}
    addresses |= {f"host{i}": f"{_PREFIX}{100 + i}" for i in range(hosts)}
    with ExitStack() as stack:
        names = stack.enter_context(tempfile.NamedTemporaryFile("w", prefix="hosts"))
        names.write("127.0.0.1 localhost\n::1 localhost\n")
        names.writelines(f"{address} {name}\n" for name, address in addresses.items())
        names.flush()

        def hold(name: str, address: str, *unshare: str) -> Namespace:
            shell = ["sh", "-c", _HOLDER, "sh", name, names.name]
            holder = subprocess.Popen(
                [*unshare, "--net", "--uts", "--mount", *shell],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # so that it outlives a Ctrl-C, and cleans up
            )
            stack.enter_context(holder)
            if not (holder.stdout and holder.stdout.readline()):
                raise RuntimeError("cannot make namespaces: that takes root, or user namespaces")
            return Namespace(name, address, holder.pid)

        switch = hold("switch", "", "unshare", *(["--map-root-user"] if os.geteuid() else []))
        unshare = [*_enter(switch.holder_pid, "--net"), "unshare"]
        namespaces = [hold(name, address, *unshare) for name, address in addresses.items()]
        names.close()  # the mounts keep its content
        _connect(switch, namespaces)
        yield Network(namespaces[0], tuple(namespaces[1:]), switch)


def _connect(switch: Namespace, namespaces: list[Namespace]) -> None:
    # Without IPv6 addresses and multicast snooping, an idle network is silent.
    script = ["link add name switch type bridge mcast_snooping 0"]
    script += ["link set switch addrgenmode none", "link set switch up"]
    for namespace in namespaces:
        peer = f"name {INTERFACE} address {_mac(namespace)} netns {namespace.holder_pid}"
        script += [
            f"link add name {namespace.name} type veth peer {peer}",
            f"link set {namespace.name} addrgenmode none",
            f"link set {namespace.name} master switch up",
        ]
    switch.run("ip", "-batch", "-", input="\n".join(script))
    for namespace in namespaces:
        script = [
            "link set lo up",
            f"link set {INTERFACE} addrgenmode none",
            f"address add {namespace.address}/24 dev {INTERFACE}",
            f"link set {INTERFACE} up",
        ]
        # All namespaces share one neighbour table, of 1,024 entries by default, which 33 hosts
        # can fill. Permanent entries do not count.
        script += [
            f"neighbour add {other.address} lladdr {_mac(other)} dev {INTERFACE} nud permanent"
            for other in namespaces
            if other is not namespace
        ]
        namespace.run("ip", "-batch", "-", input="\n".join(script))


def _enter(pid: int, *namespaces: str) -> list[str]:
    as_root = ["--user", "--preserve-credentials"] if os.geteuid() else []
    return ["nsenter", f"--target={pid}", *as_root, *namespaces]


def _mac(namespace: Namespace) -> str:
    return f"02:00:00:00:00:{int(namespace.address.removeprefix(_PREFIX)):02x}"


def _endpoint(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    return host.strip("[]").removeprefix("::ffff:"), int(port)
