"""This package runs workers in the pods of a Kubernetes cluster."""

from monarch.job.kubernetes._config import KubeConfig
from monarch.job.kubernetes._job import KubernetesJob
from monarch.job.kubernetes._mesh import ImageSpec

__all__ = ["ImageSpec", "KubeConfig", "KubernetesJob"]
