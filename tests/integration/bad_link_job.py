"""The controller of `test_bad_link.py`: `bad_link_job.py NETWORK HOW SPARES`."""

import pickle
import sys
from pathlib import Path

from replicas import OPTIONS, alone, assert_all_equal, assert_counted_once, trainer

from monarch import ft
from monarch.actor import attach_to_workers

RESET = """
table ip faults {{
  chain input {{
    type filter hook input priority 0
    ip saddr {} meta l4proto tcp reject with tcp reset
  }}
}}
"""

network, how, spares = pickle.loads(Path(sys.argv[1]).read_bytes()), sys.argv[2], int(sys.argv[3])
workers = [f"tcp://{host.address}:26600" for host in network.hosts[: 3 + spares]]
hosts = attach_to_workers(workers=workers)
train = trainer(10**6, pause_s=0.01)
with ft.start(train, 3, hosts=hosts, spares=spares, progress_timeout=20, **OPTIONS) as run:
    assert run.wait(5, 120)
    if how == "reset":
        network.hosts[0].run("nft", "-f", "-", input=RESET.format(network.hosts[1].address))
    else:
        network.cut_link(*network.hosts[:2])
    assert run.wait(run.step + 40, 200), run.failures
    while len(run.members) < 2 + spares:
        assert run.wait(run.step + 1, 120)
    run.stop()
    result = run.result(60)

assert {failure.kind for failure in result.failures} == {"link"}
(left_out,) = (failure.replica for failure in result.failures if failure.replica is not None)
assert left_out in (0, 1) and len(result.replicas) == 2 + spares
assert_all_equal(result.values, alone(result.steps))
assert_counted_once(result)
