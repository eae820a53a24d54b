"""This module checks and holds what a user asks for in one mesh of pods."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from monarch.job.kubernetes._api import Json
from monarch.job.kubernetes._config import library

RANK_LABEL = "apps.kubernetes.io/pod-index"
APP_LABEL = "app.kubernetes.io/name"
APP = "monarch-worker"
MESH_LABEL = "monarch.pytorch.org/mesh-name"
JOB_LABEL = "monarch-cpp/job"


@dataclasses.dataclass(frozen=True)
class ImageSpec:
    """This names an image that has `python` and monarch-cpp.

    `resources` are both the requests and the limits of its container.
    """

    image: str
    resources: Mapping[str, str | int | float] | None = None


@dataclasses.dataclass(frozen=True)
class Mesh:
    """This is the specification of one mesh. Saved jobs hold it, so its names must stay."""

    name: str
    hosts: int
    port: int
    rank_label: str = RANK_LABEL
    #: The label selector, if the pods exist already.
    selector: str = ""
    #: The pod template, if the job makes the pods.
    template: Json | None = None
    labels: dict[str, str] = dataclasses.field(default_factory=dict)
    annotations: dict[str, str] = dataclasses.field(default_factory=dict)


def check_name(name: object) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9]{0,62}", name)):
        raise ValueError(
            "a mesh's name is 1 to 63 lower-case letters and digits, and starts with a letter, "
            f"unlike {name!r}"
        )


def check_port(port: Any) -> int:
    if not (str(port).isdecimal() and 0 < int(port) < 1 << 16):
        raise ValueError(f"a port is a number from 1 to 65535, not {port!r}")
    return int(port)


def check_texts(what: str, entries: Mapping[str, str] | None) -> dict[str, str]:
    entries = dict(entries or {})
    for key, value in entries.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"{what} are text, unlike {key!r}: {value!r}")
        if key in (APP_LABEL, MESH_LABEL, JOB_LABEL):
            raise ValueError(f"{key} cannot be in {what}, because the job sets it")
    return entries


def template_of_image(spec: ImageSpec) -> Json:
    if not isinstance(spec, ImageSpec):
        raise TypeError(f'image_spec takes an ImageSpec("IMAGE"), not {spec!r}')
    if not (isinstance(spec.image, str) and re.fullmatch(r"\S+", spec.image)):
        raise ValueError(f"{spec.image!r} is not the name of an image")
    amounts = {name: str(amount) for name, amount in (spec.resources or {}).items()}
    resources = {"requests": amounts, "limits": dict(amounts)}
    worker = {"name": "worker", "image": spec.image, "resources": resources}
    return {"spec": {"containers": [worker], "automountServiceAccountToken": False}}


def plain_template(template: object) -> Json:
    """Copies a dict or a `V1PodTemplateSpec` into JSON's types, and checks it."""
    try:
        plain = json.loads(json.dumps(template, default=_of_model))
        variables = {each["name"] for each in plain["spec"]["containers"][0].get("env") or ()}
    except (LookupError, TypeError, AttributeError, ValueError):
        raise ValueError(
            'pod_template takes a V1PodTemplateSpec, or a dict {"spec": {"containers": [...]}} '
            "whose first container is the worker"
        ) from None
    if "MONARCH_KEY_FILE" in variables:
        raise ValueError("pod_template cannot set MONARCH_KEY_FILE: the job has a key of its own")
    return dict(_without_nulls(plain))


def _of_model(model: object) -> Any:
    with library().client.ApiClient() as client:
        return client.sanitize_for_serialization(model)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
