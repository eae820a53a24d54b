"""This package gets hosts for a script: from this machine, Slurm, Kubernetes or SSH.

What is not in `__all__`, and the module `contexts`, is the interface for the command line.
"""

import importlib
from typing import TYPE_CHECKING, Any

from monarch.job._host_targets import AttachedHost as AttachedHost
from monarch.job._host_targets import HostTarget as HostTarget
from monarch.job._host_targets import MissingHost as MissingHost
from monarch.job._job import DEFAULT_JOB_PATH, JobState, JobTrait, job_load, job_loads
from monarch.job._job import attach_each_host as attach_each_host
from monarch.job._job import has_ended as has_ended
from monarch.job._job import meshes_of as meshes_of
from monarch.job._local import LocalJob
from monarch.job._login import LoginJob, ProcessJob, ProcessState
from monarch.job._store import DamagedJobError
from monarch.job._telemetry import MeshAdminConfig, TelemetryConfig

if TYPE_CHECKING:
    from monarch.job._commands.exec import OutputFiles as OutputFiles
    from monarch.job._commands.exec import exec_command
    from monarch.job._commands.exec import files_in as files_in
    from monarch.job._commands.exec import points_of as points_of
    from monarch.job._commands.exec import start_command as start_command
    from monarch.job._commands.runner import HostCommand as HostCommand
    from monarch.job._commands.shell import shell
    from monarch.job._forward import PortForwarder
    from monarch.job._slurm import SlurmJob
    from monarch.job._ssh import SSHJob
    from monarch.job.contexts import load_current_job, set_current_job
    from monarch.job.kubernetes import KubernetesJob

__all__ = [
    "DEFAULT_JOB_PATH",
    "DamagedJobError",
    "JobState",
    "JobTrait",
    "KubernetesJob",
    "LocalJob",
    "LoginJob",
    "MeshAdminConfig",
    "PortForwarder",
    "ProcessJob",
    "ProcessState",
    "SSHJob",
    "SlurmJob",
    "TelemetryConfig",
    "exec_command",
    "job_load",
    "job_loads",
    "load_current_job",
    "set_current_job",
    "shell",
]

# These names are imported from their modules at first use, so that a script starts sooner.
_LAZY = {
    "HostCommand": "_commands.runner",
    "KubernetesJob": "kubernetes",
    "OutputFiles": "_commands.exec",
    "PortForwarder": "_forward",
    "SSHJob": "_ssh",
    "SlurmJob": "_slurm",
    "exec_command": "_commands.exec",
    "files_in": "_commands.exec",
    "load_current_job": "contexts",
    "points_of": "_commands.exec",
    "set_current_job": "contexts",
    "shell": "_commands.shell",
    "start_command": "_commands.exec",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
