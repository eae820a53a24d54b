"""A run's checkpoints share their frozen weights, which are in a checkpoint of their own.

That folder is named for its content, so weights that have changed after all get another. Each
step's manifest and DCP index name its files by relative paths, which any reader follows.
"""

import hashlib
import re
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import torch

from monarch._groups.groups import gather
from monarch._training.checkpoint.manifest import readable_fields
from monarch._training.checkpoint.paths import Location
from monarch._training.sharded_state import TensorPieces

_L = TypeVar("_L", bound=Location)

NAME = re.compile(r"frozen-[0-9a-f]{32}")
#: Frozen weights that are a smaller share of a checkpoint stay in it.
_SHARE_MIN = 0.1


def folder_name(tensors: Mapping[str, TensorPieces], frozen: Collection[str], group: Any) -> str:
    """Returns the name for these frozen weights, or "" if they are too few. It is collective."""
    pieces = [(key, *piece) for key, each in tensors.items() for piece in each.views.items()]
    own = [each for each in pieces if each[0] in frozen]
    sizes = gather(group, [sum(view.nbytes for *_, view in each) for each in (own, pieces)])
    frozen_bytes, all_bytes = map(sum, zip(*sizes, strict=True))
    if frozen_bytes <= _SHARE_MIN * all_bytes:
        return ""
    described = [(key, at, (*view.shape,), str(view.dtype), _crc(view)) for key, at, view in own]
    of_all = sorted({each for of_rank in gather(group, described) for each in of_rank})
    return f"frozen-{hashlib.sha256(repr(of_all).encode()).hexdigest()[:32]}"


def unused_in(folders: Sequence[_L]) -> list[_L]:
    """Returns the folders of frozen weights that no checkpoint among `folders` names."""
    candidates = [each for each in folders if NAME.fullmatch(each.name)]
    if not candidates:
        return []
    used = {readable_fields(each).get("frozen") for each in folders}
    return [each for each in candidates if each.name not in used]


def _crc(view: torch.Tensor) -> int:
    return zlib.crc32(view.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
