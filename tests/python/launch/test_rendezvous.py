"""The rendezvous coordinator decides from messages alone, and messages survive the wire."""

import json
import signal
import types

import pytest

from monarch._launch import rendezvous_messages as messages
from monarch._launch.rendezvous import OWN_NODE, RendezvousCoordinator, StoreAddress
from monarch._launch.rendezvous_messages import (
    Exit,
    JoinRequest,
    Leaving,
    Notice,
    RanksEnded,
    RanksFailed,
    StartRanks,
    StopRanks,
)
from monarch._torchrun import flags
from monarch.cli.run import run


class TwoNodes:
    """A coordinator for two nodes, with a transport that records its commands and timer."""

    def __init__(self, *words):
        context = run.make_context("run", ["--nnodes=2", "--rdzv-backend=c10d", *words, "a.py"])
        self.options = flags.to_options(context.params, [], on_job=False)
        self.coordinator = RendezvousCoordinator(self.options, self)
        self.sent = []

    def send(self, node, command):
        self.sent.append((node, messages.decode_command(messages.encode(command))))

    def call_later(self, delay_s, action):
        self.fire_timer = action
        return types.SimpleNamespace(cancel=lambda: None)

    def accept_nodes(self):
        pass

    def reserve_store(self):
        return StoreAddress("node0", 1234, True)

    def report(self, node, report):
        """Returns the commands that the report leads to."""
        self.sent = []
        self.coordinator.handle(node, messages.decode_report(messages.encode(report)))
        return self.sent

    def join(self, node, ranks=1):
        return self.report(node, JoinRequest.of(self.options, f"node{node}", ranks, {}))


@pytest.fixture
def started():
    nodes = TwoNodes("--max-restarts=1")
    nodes.join(OWN_NODE)
    nodes.join(7)
    return nodes


def test_a_round_starts_when_all_have_joined_and_numbers_their_ranks():
    nodes = TwoNodes()
    assert nodes.join(OWN_NODE, ranks=3) == []
    assignments = [start.assignment for _, start in nodes.join(7, ranks=2)]
    assert [(each.first_rank, each.world_size) for each in assignments] == [(0, 5), (3, 5)]


def test_only_the_first_failure_is_told_and_it_costs_one_restart(started):
    stop = StopRanks(signal.SIGTERM, False, "cause")
    assert started.report(7, RanksFailed("cause")) == [(OWN_NODE, stop), (7, stop)]
    assert started.report(OWN_NODE, RanksFailed("consequence")) == []
    assert started.report(7, RanksEnded()) == []
    commands = [command for node, command in started.report(OWN_NODE, RanksEnded()) if node == 7]
    assert commands[0] == Notice("restart 1 of 1")
    assert isinstance(commands[1], StartRanks) and commands[1].assignment.restart_count == 1


def test_a_node_that_does_not_report_its_end_is_dropped(started):
    started.report(OWN_NODE, Leaving(signal.SIGUSR1, "a signal"))
    started.report(OWN_NODE, RanksEnded())
    started.fire_timer()
    assert (7, Exit(1, "node7 did not report that its ranks had ended")) in started.sent
    assert started.sent[-1] == (OWN_NODE, Exit(1, ""))


def test_a_node_with_the_first_protocol_is_refused_by_name(started):
    terms = {"monarch-cpp's launch protocol": 1}
    fields = {"terms": terms, "code": {}, "name": "old", "ranks": 1, "role": "", "node_rank": None}
    request = messages.decode_report(json.dumps({"kind": "join", **fields}))
    _, refusal = started.report(8, request)[-1]
    answer = json.loads(messages.encode(refusal))
    assert (answer["kind"], answer["status"]) == ("end", 1)
    assert "launch protocol is 1 on old" in answer["why"]
