"""`export` turns a checkpoint's weights into safetensors files, in one process."""

import json
import math
import os
import tempfile
from pathlib import Path

import torch

from monarch._base.errors import UsageError
from monarch._training.checkpoint.dcp import StoredTensor
from monarch._training.checkpoint.destinations import run_directory
from monarch._training.checkpoint.format1 import TRAINER_MANIFEST
from monarch._training.checkpoint.manifest import MANIFEST, DamagedCheckpointError
from monarch._training.checkpoint.paths import Location
from monarch._training.checkpoint.reader import CheckpointReader
from monarch._training.sharded_state import TensorPieces

_PREFIX = "model."
#: A folder gets files of up to this size, and so much is in memory at once.
_FILE_BYTES_MAX = 4 * 2**30


def export(source: Location, output: Path) -> CheckpointReader:
    """Writes the model's tensors of a checkpoint, or of a run's newest. Returns that one's reader.

    `output` is a `.safetensors` file, or else a folder in the layout of Hugging Face's models.
    """
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    if os.path.lexists(output) and not (output.is_dir() and not any(output.iterdir())):
        raise UsageError(f"{output} exists, so it is left as it is")
    reader = _open(source)
    stored = {k: each for k, each in reader.stored_tensors().items() if k.startswith(_PREFIX)}
    if not stored:
        raise UsageError(f"{reader.path} has no tensors of a model")
    is_file = output.suffix == ".safetensors"
    files = {output.name: [*stored]} if is_file else _files_for(stored)
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=output.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        for name, keys in files.items():
            tensors = {k: torch.empty(stored[k].shape, dtype=stored[k].dtype) for k in keys}
            reader.read_into({key: TensorPieces.of(each) for key, each in tensors.items()})
            named = {key.removeprefix(_PREFIX): each for key, each in tensors.items()}
            try:
                save_file(named, draft / name, {"format": "pt"})
            except SafetensorError as error:  # as which it raises a full disk too
                raise OSError(f"cannot write {output}: {error}") from None
            del tensors, named
        if len(files) > 1:
            names = {k.removeprefix(_PREFIX): name for name, keys in files.items() for k in keys}
            size = {"total_size": sum(map(_nbytes, stored.values()))}
            index = json.dumps({"metadata": size, "weight_map": names}, indent=2)
            (draft / "model.safetensors.index.json").write_text(index, encoding="utf-8")
        if config := reader.manifest.details.get("model_config"):
            (draft / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
        (draft / output.name if is_file else draft).rename(output)
    return reader


def _open(source: Location) -> CheckpointReader:
    if not source.exists():
        raise UsageError(f"{source} does not exist")
    if not any((source / name).exists() for name in (MANIFEST, TRAINER_MANIFEST)):
        steps = run_directory(source, run_id="").newest_first()
        if not steps:
            raise UsageError(f"{source} is no checkpoint, and no folder of a run that has any")
        source = steps[0]
    try:
        return CheckpointReader.verified(source, None)
    except DamagedCheckpointError as error:
        raise UsageError(f"{source} is damaged: {error}") from None


def _files_for(stored: dict[str, StoredTensor]) -> dict[str, list[str]]:
    groups: list[list[str]] = []
    room = -1
    for key, tensor in stored.items():
        if _nbytes(tensor) > room:
            groups.append([])
            room = _FILE_BYTES_MAX
        groups[-1].append(key)
        room -= _nbytes(tensor)
    if len(groups) == 1:
        return {"model.safetensors": groups[0]}
    return {f"model-{n:05}-of-{len(groups):05}.safetensors": e for n, e in enumerate(groups, 1)}


def _nbytes(tensor: StoredTensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize
