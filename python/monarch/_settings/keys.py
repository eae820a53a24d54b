"""This module lists every setting, with its kind, its default and its environment variable."""

from monarch._settings.enums import ChannelTransport, Encoding
from monarch._settings.kinds import (
    Kind,
    count,
    duration,
    encoding,
    flag,
    fraction,
    liveness,
    size,
    text,
    transport,
)

#: A setting is its kind, its default, and its environment variable if it has one.
Setting = tuple[Kind, object, str | None]

EFFECTIVE: dict[str, Setting] = {
    "codec_max_frame_length": (size, 10 << 30, "HYPERACTOR_CODEC_MAX_FRAME_LENGTH"),
    "mailbox_bytes": (size, 16 << 20, "MONARCH_MAILBOX_BYTES"),
    "send_queue_bytes": (size, 1 << 30, "MONARCH_SEND_QUEUE_BYTES"),
    "send_timeout": (duration, "5m", "MONARCH_SEND_TIMEOUT"),
    "segment_pool_bytes": (size, 4 << 30, "MONARCH_SEGMENT_POOL_BYTES"),
    "mesh_attach_config_timeout": (duration, "1m", "HYPERACTOR_MESH_ATTACH_CONFIG_TIMEOUT"),
    "liveness_timeout": (liveness, "10s", "MONARCH_LIVENESS_TIMEOUT"),
    "host_replacement_timeout": (duration, "10m", "MONARCH_HOST_REPLACEMENT_TIMEOUT"),
    "preemption_grace": (duration, "25s", "MONARCH_PREEMPTION_GRACE"),
    "checkpoint_stall_timeout": (duration, "5m", "MONARCH_CHECKPOINT_STALL_TIMEOUT"),
    "host_spawn_ready_timeout": (duration, "30s", "HYPERACTOR_HOST_SPAWN_READY_TIMEOUT"),
    "mesh_proc_spawn_max_idle": (duration, "30s", "HYPERACTOR_MESH_PROC_SPAWN_MAX_IDLE"),
    "actor_spawn_max_idle": (duration, "30s", "HYPERACTOR_MESH_ACTOR_SPAWN_MAX_IDLE"),
    "cleanup_timeout": (duration, "3s", "HYPERACTOR_CLEANUP_TIMEOUT"),
    "stop_actor_timeout": (duration, "10s", "HYPERACTOR_STOP_ACTOR_TIMEOUT"),
    "process_exit_timeout": (duration, "10s", "HYPERACTOR_PROCESS_EXIT_TIMEOUT"),
    "prefix_with_rank": (flag, True, None),
    "tail_log_lines": (count, 5, "HYPERACTOR_MESH_TAIL_LOG_LINES"),
    "enable_file_capture": (flag, False, "HYPERACTOR_MESH_ENABLE_FILE_CAPTURE"),
    "log_dir": (text, ".monarch/logs", "MONARCH_LOG_DIR"),
    "keep_history": (flag, True, "MONARCH_KEEP_HISTORY"),
    "data_address": (text, "", "MONARCH_DATA_ADDRESS"),
    "rdma_allow_tcp_fallback": (flag, True, "MONARCH_RDMA_ALLOW_TCP_FALLBACK"),
    "rdma_disable_ibverbs": (flag, False, "MONARCH_RDMA_DISABLE_IBVERBS"),
    "rdma_force_ucx": (flag, False, "MONARCH_RDMA_FORCE_UCX"),
}

# These are accepted so that programs written for Monarch run unchanged.
WITHOUT_EFFECT: dict[str, Setting] = {
    "default_transport": (transport, ChannelTransport.Unix, "HYPERACTOR_MESH_DEFAULT_TRANSPORT"),
    "enable_log_forwarding": (flag, False, "HYPERACTOR_MESH_ENABLE_LOG_FORWARDING"),
    "message_delivery_timeout": (duration, "30s", "HYPERACTOR_MESSAGE_DELIVERY_TIMEOUT"),
    "supervision_watchdog_timeout": (
        duration,
        "2m",
        "HYPERACTOR_MESH_SUPERVISION_WATCHDOG_TIMEOUT",
    ),
    "mesh_orphan_timeout": (duration, "1m", "HYPERACTOR_MESH_ORPHAN_TIMEOUT"),
    "mesh_terminate_timeout": (duration, "10s", "HYPERACTOR_MESH_TERMINATE_TIMEOUT"),
    # The rest tune the internals of Monarch's own runtime.
    "channel_net_rx_buffer_full_check_interval": (duration, "5s", None),
    "default_encoding": (encoding, Encoding.Multipart, None),
    "enable_dest_actor_reordering_buffer": (flag, True, None),
    "force_file_log": (flag, False, None),
    "get_actor_state_max_idle": (duration, "30s", None),
    "get_proc_state_max_idle": (duration, "1m", None),
    "max_cast_dimension_size": (count, 16, None),
    "max_cast_fanout": (count, 16, None),
    "mesh_admin_addr": (text, "[::]:1729", None),
    "mesh_bootstrap_enable_pdeathsig": (flag, True, None),
    "mesh_terminate_concurrency": (count, 16, None),
    "message_ack_every_n_messages": (count, 1000, None),
    "message_ack_time_interval": (duration, "500ms", None),
    "message_latency_sampling_rate": (fraction, 0.01, None),
    "message_ttl_default": (count, 64, None),
    "proc_stop_max_idle": (duration, "30s", None),
    "rdma_ibverbs_target": (text, "", None),
    "rdma_max_chunk_size_mb": (count, 64, None),
    "rdma_peer_device_affinity": (text, "", None),
    "rdma_runtime_worker_threads": (count, 4, None),
    "rdma_tcp_fallback_parallelism": (count, 1, None),
    "read_log_buffer": (count, 100, None),
    "small_write_threshold": (count, 256, None),
    "split_max_buffer_age": (duration, "50ms", None),
    "split_max_buffer_size": (count, 5, None),
}

KEYS = EFFECTIVE | WITHOUT_EFFECT
