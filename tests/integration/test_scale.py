import json
import subprocess
from pathlib import Path

import pytest

SIMULATOR = Path(__file__).parents[2] / "build/dev/monarch-scale"


@pytest.mark.timeout(600)
def test_casts_survive_faults_on_16384_simulated_hosts():
    hosts = 16384
    output = subprocess.check_output([SIMULATOR, str(hosts), "storm"])
    damage = json.loads(output)
    assert damage["hosts_lost"] == damage["hosts_struck"] > 0
    assert damage["survivors"] == 8 * (hosts - damage["hosts_lost"])
    assert damage["out_of_step"] == 0
