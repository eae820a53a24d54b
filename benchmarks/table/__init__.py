"""What is measured, on which systems, and the targets.

To add a row, add a `Work` to a module here and a function of the same name to each system's
workload file. A number after a hyphen in the name is that function's argument. A row that is
`between_hosts` has its function in the system's other file, and the number is that of its hosts.
A row with `scripts` names its own files, which in place of samples may return
`{"samples": ..., "remark": ...}`, and the remark follows the figures.
"""

from table import (
    actors,
    data_plane,
    hosts,
    insight,
    jobs,
    large_models,
    one_copy,
    parallel,
    supervisor,
    tensors,
    training,
    weights,
)
from table.model import System, Target, Work

__all__ = ["SECTIONS", "SYSTEMS", "WORKS", "System", "Target", "Work"]

_MONARCH_SCRIPTS = "monarch_actors.py", "monarch_hosts.py"

SYSTEMS = (
    System("ours", "monarch-cpp", "#d9480f", *_MONARCH_SCRIPTS),
    System("floor", "Floor", "#868e96", "floors.py", "floor_hosts.py"),
    System("torchmonarch", "torchmonarch", "#7048a8", *_MONARCH_SCRIPTS, venv="peers"),
    System("ray", "Ray", "#1864ab", "ray_actors.py", "ray_hosts.py", venv="peers"),
    System("ray-graph", "Ray compiled", "#3aa6b9", "ray_graphs.py", venv="peers"),
    System("gloo", "Gloo", "#2b8a3e"),
    System("mpich", "MPICH", "#b08900"),
    System("torchrun", "DDP, torchrun", "#495057"),
    System("launcher", "torchrun", "#495057"),
    System("local", "A local launch", "#868e96"),
    System("torchft", "TorchFT", "#a61e4d", venv="torchft"),
    System("torchft-tuned", "TorchFT tuned", "#e64980", venv="torchft"),
    System("best", "Best candidate", "#f59f00"),
    System("by-hand", "By hand", "#495057"),
    System("ddp", "DDP, Gloo", "#2b8a3e"),
    System("fsdp-lean", "FSDP2 lean, Gloo", "#1864ab"),
    System("fsdp-fast", "FSDP2 fast, Gloo", "#3aa6b9"),
    System("transformers", "Transformers, Gloo", "#b08900"),
)

# Each is reported and published by itself, with columns for its own systems.
SECTIONS = {
    "actors": actors.WORKS,
    "hosts": hosts.WORKS,
    "data-plane": data_plane.WORKS,
    "training": training.WORKS,
    "supervisor": supervisor.WORKS,
    "parallel": parallel.WORKS,
    "large-models": large_models.WORKS,
    "one-copy": one_copy.WORKS,
    "jobs": jobs.WORKS,
    "tensors": tensors.WORKS,
    "insight": insight.WORKS,
    "weights": weights.WORKS,
}
WORKS = tuple(work for section in SECTIONS.values() for work in section)
