"""Runs a command under the kernel's limits for ordinary users, from which root is exempt.

Those exemptions count only in the machine's first user namespace. So root's command gets a new one
with the same ids, where it can still mount, make namespaces and become another user.
"""

import ctypes
import os
import re
import sys
from pathlib import Path

CAP_SYS_ADMIN, CAP_SYS_RESOURCE = 21, 24
CLONE_NEWUSER = 0x10000000


def is_exempt() -> bool:
    status = Path("/proc/self/status").read_text()
    capabilities = int(re.findall(r"CapEff:\s*(\w+)", status)[0], 16)
    is_in_first = Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]
    return is_in_first and bool(capabilities & (1 << CAP_SYS_ADMIN | 1 << CAP_SYS_RESOURCE))


def enter_user_namespace() -> bool:
    """Only a process outside it can map its ids, so a child does. False if there are none."""
    pid, (reader, writer) = os.getpid(), os.pipe()
    if (child := os.fork()) == 0:
        os.close(writer)
        if os.read(reader, 1):
            for kind in "uid", "gid":
                # All ids but the last, which tells it from the first namespace.
                Path(f"/proc/{pid}/{kind}_map").write_text(f"0 0 {2**32 - 2}")
        os._exit(0)
    if has_entered := ctypes.CDLL(None).unshare(CLONE_NEWUSER) == 0:
        os.write(writer, b"!")
    os.close(writer)
    if os.waitpid(child, 0)[1] != 0:
        sys.exit("the ids of the new user namespace could not be mapped")
    return has_entered


def main(command: list[str]) -> None:
    if is_exempt() and not enter_user_namespace():
        command = ["setpriv", "--bounding-set=-sys_admin,-sys_resource", *command]
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
