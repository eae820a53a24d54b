"""Our declarations of the GPU drivers agree with the vendors' own headers."""

import re
import subprocess

import pytest
from fake_gpu import DRIVERS, ROOT, VENDORS, compiler, header_flags

HEADER = "monarch/device/driver.h"
DECLARATIONS = (ROOT / "cpp" / HEADER).read_text()
FUNCTION = re.compile(r'(\w+)\{\s*\*this,\s*(?:"(\w+)"|nullptr),\s*(?:"(\w+)"|nullptr)\}')

# Ours, then CUDA's and HIP's.
STRUCTS = {"IpcHandle": ("CUipcMemHandle", "hipIpcMemHandle_t")}
CONSTANTS = {
    "kSuccess": ("CUDA_SUCCESS", "hipSuccess"),
    "kNotReady": ("CUDA_ERROR_NOT_READY", "hipErrorNotReady"),
    "kStreamNonBlocking": ("CU_STREAM_NON_BLOCKING", "hipStreamNonBlocking"),
    "kEventDisableTiming": ("CU_EVENT_DISABLE_TIMING", "hipEventDisableTiming"),
    "kHostPortable": ("CU_MEMHOSTALLOC_PORTABLE", "hipHostMallocPortable"),
    "kIpcLazyPeerAccess": ("CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS", "hipIpcMemLazyEnablePeerAccess"),
}


def check(vendor, declarations, folder):
    """Compiles an assertion for everything that `declarations` has."""
    column = VENDORS.index(vendor)
    functions = FUNCTION.findall(declarations)
    lines = [f"CHECK_FUNCTION_COUNT({len(functions)});"]
    for member, *symbols in functions:
        if symbols[column]:
            lines.append(f"CHECK_FUNCTION({member}, {symbols[column]});")
    for name in set(re.findall(r"struct (\w+) \{", declarations)) - {"Driver"}:
        lines.append(f"CHECK_STRUCT({name}, {STRUCTS[name][column]});")
    for name in set(re.findall(r"\bk[A-Z]\w+", declarations)):
        lines.append(f"CHECK_CONSTANT({name}, {CONSTANTS[name][column]});")

    (folder / HEADER).parent.mkdir(parents=True)
    (folder / HEADER).write_text(declarations)
    flags = [*header_flags(vendor), "-iquote", folder, "-include", DRIVERS / "header_check.h"]
    return subprocess.run(
        [*compiler(), *flags, "-fsyntax-only", "-xc++", "-"],
        input="\n".join(lines),
        capture_output=True,
        text=True,
    )


@pytest.mark.slow
@pytest.mark.parametrize("vendor", VENDORS)
def test_every_declaration_matches_the_real_one(vendor, tmp_path):
    result = check(vendor, DECLARATIONS, tmp_path)
    assert result.returncode == 0, result.stderr


def test_each_kind_of_mistake_is_caught(tmp_path):
    mistakes = {
        "destroy_event": ('"cuEventDestroy_v2"', '"cuEventDestroy"'),
        "record_event": ("Status(Event, Stream)", "Status(Event)"),
        "synchronize": ("Status(Stream)", "long(Stream)"),
        "allocate_pinned": ("void**, std::size_t", "void**, unsigned"),
        "create_event": ("Status(Event*,", "Status(Event,"),
        "find_allocation": ("Address*, std::size_t*", "Address*, unsigned*"),
        "IpcHandle": ("char, 64", "char, 60"),
        "kNotReady": ("= 600", "= 34"),
        "Driver": ("Library library;", "Library library; void (*unchecked)();"),
    }
    declarations = DECLARATIONS
    for right, wrong in mistakes.values():
        declarations = declarations.replace(right, wrong)
    errors = check("cuda", declarations, tmp_path).stderr
    found = set(re.findall(r"error: .*wrong: (\w+)", errors))
    assert found == {*mistakes, "get_handle", "open_handle"}, errors
