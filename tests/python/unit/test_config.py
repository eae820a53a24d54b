"""Settings come from overrides, the environment and defaults, and are checked."""

import asyncio
import inspect
import pickle
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from monarch._settings import store
from monarch._settings.keys import KEYS, WITHOUT_EFFECT
from monarch.config import (
    ChannelTransport,
    clear_runtime_config,
    configure,
    configured,
    get_global_config,
    get_runtime_config,
    parametrize_config,
    parametrize_config_pointwise,
)

pytestmark = pytest.mark.filterwarnings("ignore:the setting .* has no effect")


@pytest.fixture(autouse=True)
def fresh_store(monkeypatch):
    """Keeps these tests' values away from a runtime that other tests have started."""
    monkeypatch.setattr(store, "_overrides", {})
    monkeypatch.setattr(store, "_subscribers", [])
    monkeypatch.setattr(store, "_not_yet_warned", set(WITHOUT_EFFECT))
    for _, _, variable in KEYS.values():
        if variable:
            monkeypatch.delenv(variable, raising=False)


def test_the_runtime_gets_bytes_and_seconds():
    configure(cleanup_timeout="250ms")
    assert store.effective() == {
        "codec_max_frame_length": 10 * 2**30,
        "mailbox_bytes": 16 * 2**20,
        "send_queue_bytes": 2**30,
        "send_timeout": 300,
        "segment_pool_bytes": 4 * 2**30,
        "mesh_attach_config_timeout": 60,
        "liveness_timeout": 10,
        "host_replacement_timeout": 600,
        "preemption_grace": 25,
        "checkpoint_stall_timeout": 300,
        "host_spawn_ready_timeout": 30,
        "mesh_proc_spawn_max_idle": 30,
        "actor_spawn_max_idle": 30,
        "cleanup_timeout": 0.25,
        "stop_actor_timeout": 10,
        "process_exit_timeout": 10,
        "prefix_with_rank": True,
        "tail_log_lines": 5,
        "enable_file_capture": False,
        "log_dir": ".monarch/logs",
        "keep_history": True,
        "data_address": "",
        "rdma_allow_tcp_fallback": True,
        "rdma_disable_ibverbs": False,
        "rdma_force_ucx": False,
    }


def test_every_value_read_back_can_be_pickled_and_set_again():
    defaults = get_global_config()
    configure(**pickle.loads(pickle.dumps(defaults)))
    assert get_runtime_config() == defaults


def test_overrides_add_up_until_cleared():
    configure(mailbox_bytes=1)
    configure(send_timeout="1s")
    get_runtime_config().clear()
    assert get_runtime_config() == {"mailbox_bytes": 1, "send_timeout": "1s"}
    clear_runtime_config()
    assert get_runtime_config() == {}


def test_configured_nests_and_restores_after_an_error():
    with configured(mailbox_bytes=1, send_timeout="1s"):
        with pytest.raises(KeyError), configured(mailbox_bytes=2) as inner:
            configure(cleanup_timeout="1s")
            raise KeyError
        assert (inner["mailbox_bytes"], inner["send_timeout"]) == (2, "1s")
        assert inner["cleanup_timeout"] == "3s"
        assert get_runtime_config() == {"mailbox_bytes": 1, "send_timeout": "1s"}
    assert get_runtime_config() == {}


@pytest.mark.parametrize(
    ("given", "normal"),
    [
        ("90s", "1m 30s"),
        ("1h30m", "1h 30m"),
        ("5sec", "5s"),
        ("1.5s", "1s 500ms"),
        ("1500us", "1ms 500us"),
        (" 1 m 3 s ", "1m 3s"),
        ("0ms", "0s"),
        ("36h", "1day 12h"),
        ("2 weeks", "14days"),
        ("400d", "1year 1month 4days 7h 26m 24s"),
    ],
)
def test_durations_read_back_normalised(given, normal):
    for spelling in (given, normal):
        configure(send_timeout=spelling)
        assert get_global_config()["send_timeout"] == normal


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [
        *[
            ("send_timeout", value, TypeError)
            for value in (5, 1.5, None, "", "5", "s", "s5", "-1s", "1 1s", "1.2.3s", "1m5", "5S")
        ],
        ("send_timeout", "11years", ValueError),
        *[("mailbox_bytes", value, TypeError) for value in ("1", 1.0, True, None, -1)],
        *[("mailbox_bytes", value, ValueError) for value in (0, -1, 2**63)],
        ("enable_log_forwarding", 1, TypeError),
        ("message_latency_sampling_rate", float("nan"), ValueError),
        ("mesh_admin_addr", 1729, TypeError),
        ("default_encoding", "json", TypeError),
        ("default_transport", 3, TypeError),
        *[("default_transport", value, ValueError) for value in ("udp", "tcp://a", "ftp://a:1")],
    ],
)
def test_a_bad_value_names_its_key_and_changes_nothing(key, value, error):
    with pytest.raises(error, match=f"{re.escape(repr(value))} for {key}: expected"):
        configure(cleanup_timeout="1s", **{key: value})
    assert get_runtime_config() == {}


def test_an_unknown_key_gets_a_suggestion():
    with pytest.raises(ValueError, match=r"'send_timout'.*'send_timeout'"):
        configure(send_timout="1s")


@pytest.mark.parametrize(
    ("given", "normal"),
    [
        (ChannelTransport.Tls, ChannelTransport.Tls),
        ("tcp", ChannelTransport.TcpWithHostname),
        ("tcp://[::1]:7000", "tcp://[::1]:7000"),
    ],
)
def test_a_transport_is_a_member_a_name_or_a_url(given, normal):
    with configured(default_transport=given) as config:
        assert config["default_transport"] == normal


def test_configure_beats_the_environment_which_beats_the_default(monkeypatch):
    monkeypatch.setenv("MONARCH_MAILBOX_BYTES", "4096")
    monkeypatch.setenv("HYPERACTOR_CLEANUP_TIMEOUT", "90s")
    monkeypatch.setenv("HYPERACTOR_MESH_ENABLE_LOG_FORWARDING", "true")
    monkeypatch.setenv("MONARCH_SEND_TIMEOUT", "")
    config = get_global_config()
    assert (config["mailbox_bytes"], config["cleanup_timeout"]) == (4096, "1m 30s")
    assert (config["enable_log_forwarding"], config["send_timeout"]) == (True, "5m")
    assert get_runtime_config() == {}
    configure(mailbox_bytes=1)
    assert store.effective()["mailbox_bytes"] == 1


def test_a_bad_environment_variable_is_named(monkeypatch):
    monkeypatch.setenv("MONARCH_MAILBOX_BYTES", "16M")
    with pytest.raises(TypeError, match="'16M' for environment variable MONARCH_MAILBOX_BYTES"):
        store.effective()


def test_a_key_without_effect_warns_once_at_the_callers_line():
    with pytest.warns(UserWarning, match="no effect") as caught:
        configure(max_cast_fanout=2, mailbox_bytes=1)
        with configured(max_cast_fanout=3, read_log_buffer=4):
            pass
    assert [str(each.message).split()[2] for each in caught] == [
        "max_cast_fanout",
        "read_log_buffer",
    ]
    assert {each.filename for each in caught} == {__file__}


def test_a_variable_without_effect_warns(monkeypatch):
    monkeypatch.setenv("HYPERACTOR_MESH_ORPHAN_TIMEOUT", "5s")
    with pytest.warns(UserWarning, match="HYPERACTOR_MESH_ORPHAN_TIMEOUT"):
        store.effective()


def test_a_proc_inherits_its_parents_settings_in_silence(monkeypatch):
    monkeypatch.setenv("HYPERACTOR_MESH_TAIL_LOG_LINES", "5")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        store.inherit({"max_cast_fanout": 2, "send_timeout": "2s"})
        assert store.effective()["send_timeout"] == 2
    assert get_global_config()["max_cast_fanout"] == 2


def test_subscribers_see_every_change():
    seen = []
    store.subscribe(lambda: seen.append(store.effective()["send_timeout"]))
    configure(send_timeout="1s")
    with configured(send_timeout="2s"):
        pass
    store.inherit({"send_timeout": "3s"})
    clear_runtime_config()
    assert seen == [1, 2, 1, 3, 300]


@parametrize_config(mailbox_bytes={1, 2})
@parametrize_config_pointwise(send_queue_bytes=[3, 4], send_timeout=["3s", "4s"])
def test_decorators_stack_and_leave_fixtures_working(request):
    overrides = get_runtime_config()
    assert len(overrides) == 3
    assert all(f"{key}={value}" in request.node.name for key, value in overrides.items())


@pytest.mark.parametrize(
    ("decorator", "expected"),
    [
        (parametrize_config, [(1, 3), (1, 4), (2, 3), (2, 4)]),
        (parametrize_config_pointwise, [(1, 3), (2, 4)]),
    ],
)
def test_an_async_test_runs_for_the_product_or_the_zip(decorator, expected):
    @decorator(mailbox_bytes=[1, 2], send_queue_bytes=[3, 4])
    async def test():
        await asyncio.sleep(0)
        return tuple(get_runtime_config().values())

    assert inspect.iscoroutinefunction(test)
    parameter, cases = test.pytestmark[0].args
    assert [asyncio.run(test(**{parameter: case})) for case in cases] == expected


def test_decorators_refuse_options_that_make_no_cases():
    with pytest.raises(ValueError, match="at least one"):
        parametrize_config()
    with pytest.raises(TypeError, match="collection"):
        parametrize_config(send_timeout="1s")
    with pytest.raises(ValueError, match="same number"):
        parametrize_config_pointwise(mailbox_bytes=[1], send_queue_bytes=[1, 2])


def test_importing_config_loads_nothing_heavy():
    script = "import sys, monarch.config; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"pytest", "torch", "dataclasses", "difflib"} & set(modules)


def test_every_key_and_variable_is_documented():
    page = (Path(__file__).parents[3] / "docs" / "configuration.md").read_text()
    names = [*KEYS, *(variable for _, _, variable in KEYS.values() if variable)]
    assert [name for name in names if f"`{name}`" not in page] == []
