"""One sharded copy on 6 hosts takes 100 faults, and ends with the weights of one process."""

import os

import pytest
from test_hosts import BENCHMARKS, HERE, Cluster, wait_until

HOSTS = 6
FAULTS = os.environ.get("MONARCH_TEST_FAULTS", "100")


@pytest.mark.timeout(1800)
def test_a_hundred_faults_change_no_weight_and_lose_no_sample(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import namespaces

    with namespaces.network(HOSTS) as network:
        cluster = Cluster(network, tmp_path)
        script = HERE / "one_copy_storm.py"
        output = cluster.run(script, tmp_path / "network", FAULTS, 1, PYTHONPATH=str(BENCHMARKS))
        assert wait_until(lambda: not cluster.leftovers())
    assert "has counted once" in output
    assert "going on from the checkpoint" not in output
