"""The stack of a thread can be read while that thread goes on running."""

import subprocess
import sys

SCRIPT = """
import gc, threading, time, types
from monarch._base.frames import innermost, outwards

def descend(depth):
    return descend(depth - 1) if depth else time.sleep(0)

exec(f"def overwrite({','.join(f'a{n}=1.5' for n in range(300))}): time.sleep(0)")

def churn():
    while True:
        descend(9), overwrite()

thread = threading.Thread(target=churn, daemon=True)
thread.start()
reader = threading.get_ident()
gc.callbacks.append(lambda *_: threading.get_ident() == reader and time.sleep(1e-5))
seen = set()
for turn in range(1000):
    gc.collect(0)
    gc.set_threshold(1 + turn % 20)
    for frame in list(outwards(innermost()[thread.ident])):
        assert type(frame) is types.FrameType
        seen.add(frame.f_code.co_name)
assert gc.isenabled() and {"churn", "descend"} <= seen, seen
gc.disable()
assert innermost() and not gc.isenabled()
"""


def test_a_collection_that_lets_the_thread_run_does_no_harm():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=60)
