"""`monarch._torchrun` parses a command for `serve`, and sets a process's variables."""

import os

import pytest

from monarch._torchrun import env, flags


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


def test_a_single_node_command_ignores_the_rendezvous_and_pet_variables(environment):
    environment["PET_NNODES"] = "4"
    line = "--rdzv_backend etcd --node-rank 3 --master_port=7 --nproc 2 -m -- package --tee 3 -- x"
    assert flags.parse_single_node(line.split()) == flags.SingleNodeCommand(
        ["-m", "package", "--tee", "3", "--", "x"], "1", "2", "127.0.0.1", 7
    )


def test_a_rank_gets_only_the_variables_that_its_caller_gives(environment):
    env.export_rank(rank=3, world_size=4, local_rank=1)
    assert environment == {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1"}
    env.export_rank(rank=3, world_size=4, local_rank=1, local_world_size=2)
    assert environment["LOCAL_WORLD_SIZE"] == "2"


def test_a_rank_of_a_mesh_gets_no_variable_of_torchruns_agent(environment):
    environment["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    env.export_mesh_rank(
        rank=3, world_size=4, local_world_size=2, master_address="head", master_port=7
    )
    assert len(environment) == 11
    assert not [name for name in environment if name.startswith("TORCHELASTIC")]
