"""A replica saves its state to the run's `checkpoint_dir`, and resumes from the newest one."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from monarch._base.errors import UsageError
from monarch._groups.groups import any_rank, gather
from monarch._training.checkpoint import resume
from monarch._training.checkpoint.destinations import run_directory
from monarch._training.checkpoint.manifest import Manifest, Writer
from monarch._training.checkpoint.paths import location_of
from monarch._training.checkpoint.reader import CheckpointReader
from monarch._training.checkpoint.watch import WriteWatch
from monarch._training.checkpoint.writer import write_step
from monarch.ft._options import Options
from monarch.ft._rank.attempt import LoopContext
from monarch.ft._rank.state import format1, sharded, trainer_checkpoint
from monarch.ft._rank.state.replicated import EXTRAS, UNCHECKED

_KEYS_NAMED_MAX = 5


class Checkpoints:
    """`Checkpoints` saves and loads one rank's state. Both are collective over the replica."""

    def __init__(self, options: Options, loop_context: LoopContext, mesh: DeviceMesh) -> None:
        assert options.checkpoint_dir
        self._directory = run_directory(
            location_of(options.checkpoint_dir), options.run_id, options.keep
        )
        self._context = loop_context
        self._state = loop_context.state
        self._mesh = mesh
        self._start_seed = options.seed
        assert options.startup_timeout
        self._stall_timeout_s = options.startup_timeout
        self._layout = sharded.replica_layout(self._state, mesh)
        self._group: Any = dist.new_group()  # training goes on in the default one
        self._rank = dist.get_rank()

    def require_shared(self) -> None:
        resume.require_shared(self._directory)

    def save(self, step: int, on_done: Callable[[str], None]) -> None:
        """Copies the state, and writes that copy in the background.

        Without the memory for a copy, it writes the state itself, and waits for that. At the
        end, rank 0 calls `on_done` with the error, or with "" if there was none.
        """
        if any_rank(dist.group.WORLD, self._group.errored() is not None):  # an earlier save lost it
            dist.destroy_process_group(self._group)
            self._group = dist.new_group()
        group, watch = self._group, self._context.client.write_watch
        record = self._context.sampling.record(step)
        frozen = {
            f"{prefix}.{name}"
            for prefix, module in self._state.modules.items()
            for name, parameter in module.named_parameters(remove_duplicate=False)
            if not parameter.requires_grad
        }

        def write(trees_of: Callable[[], dict[str, Any]]) -> None:
            problem = ""
            try:
                self._write(step, trees_of, record, frozen, watch)
            except Exception as error:
                problem = repr(error)
                group._abort(f"gave it up, because of {problem}")  # or other ranks would wait
            if self._rank == 0:
                on_done(problem)

        trees_of = self._copy_state()
        is_copied = not any_rank(dist.group.WORLD, trees_of is None)
        if not is_copied:
            trees_of = self._read_state()
        name = "monarch-ft-checkpoint"
        writer = threading.Thread(target=write, args=[trees_of], name=name, daemon=True)
        writer.start()
        if not is_copied:
            self._wait_or_abandon(writer)

    def load_newest(self) -> int | None:
        """Loads the newest whole checkpoint and returns its step, or None if there is none."""
        newest = resume.claim_and_find_newest(self._directory, self._group)
        if newest.reader is None:
            self._state.require_schedulers()
            return None
        self._load(newest.reader)
        if self._rank == 0:
            newest.set_aside_damaged(self._directory, "monarch.ft")
        return newest.reader.manifest.step

    def _copy_state(self) -> Callable[[], dict[str, Any]] | None:
        """Returns a function that gives the trees of a copy, or None if none can be made."""
        try:
            snapshot = self._state.snapshot()
        except UsageError:
            raise
        except Exception:  # if memory was not the cause, the write meets it again and reports it
            return None
        return lambda: {name: packed.open() for name, packed in snapshot.items()}

    def _read_state(self) -> Callable[[], dict[str, Any]]:
        """Returns a function that gives the trees themselves, or raises what making them did."""
        outcome = concurrent.futures.Future[dict[str, Any]]()
        try:
            outcome.set_result(self._state.trees())
        except Exception as error:
            outcome.set_exception(error)
        return outcome.result

    def _wait_or_abandon(self, writer: threading.Thread) -> None:
        """Returns once no write that can still be committed reads the state, on any rank."""
        client = self._context.client
        watch = client.write_watch
        with client.busy(self._stall_timeout_s):
            if not watch.wait_unless_stalled(writer, self._stall_timeout_s, client.progress):
                watch.abandon()
                client.write_watch = WriteWatch(watch.progress)
                self._group._abort(
                    f"had no answer from its storage for {self._stall_timeout_s:g} s"
                )
        with client.waiting():
            dist.barrier()

    def _write(
        self,
        step: int,
        trees_of: Callable[[], dict[str, Any]],
        record: dict[str, Any],
        frozen: set[str],
        watch: WriteWatch,
    ) -> None:
        problem = ""
        try:
            trees = trees_of()
        except Exception as error:
            problem = repr(error)
        if problem := next(filter(None, gather(self._group, problem)), ""):
            raise RuntimeError(f"the state could not be read: {problem}")
        self._state.drop_unchanged_buffers(trees)
        state, rank_local = sharded.capture(trees, self._group)
        manifest = self._manifest(step, rank_local, record)
        write_step(self._directory, state, manifest, frozen, self._group, watch)

    def _manifest(self, step: int, rank_local: set[str], record: dict[str, Any]) -> Manifest:
        global_batch = self._context.global_batch
        # Modules note all kinds of things in their attributes, which tie no run to its layout.
        binding = (key for key in rank_local if not key.startswith(f"{UNCHECKED}.attributes."))
        details = {
            "origin": record["origin"],
            "bookmark": record["bookmark"],
            "start_seed": self._start_seed,
            "layout": self._layout,
            "rank_local": sorted(binding)[:_KEYS_NAMED_MAX],
        }
        sampling = {"global_batch": global_batch} | record["sampling"]
        return Manifest(Writer.FT, step, step * global_batch, sampling, details)

    def _load(self, reader: CheckpointReader) -> None:
        manifest, path = reader.manifest, reader.path
        if manifest.writer is Writer.PARALLEL:
            record = trainer_checkpoint.sampling_record(reader, self._context.global_batch)
        else:
            record = {"sampling": manifest.sampling, "origin": manifest.details.get("origin")}
        record["bookmark"] = manifest.details.get("bookmark")
        self._context.sampling.resume(record, path)
        if manifest.step > self._context.total:
            raise UsageError(f"{path} is past total={self._context.total}")
        trees = self._read_trees(reader)
        kinds = trees[EXTRAS]["kinds"]
        if kinds != self._state.kinds():
            raise UsageError(f"{path} holds {kinds}, but steps() was given {self._state.kinds()}")
        try:
            self._state.load(trees)
        except (RuntimeError, ValueError, KeyError) as error:
            raise UsageError(f"{path} does not fit: {error}") from None

    def _read_trees(self, reader: CheckpointReader) -> dict[str, Any]:
        manifest = reader.manifest
        if manifest.writer is Writer.PARALLEL:
            return trainer_checkpoint.read_trees(reader, self._state, self._mesh)
        if manifest.format == 1:
            return format1.read_trees(reader, self._state, self._mesh)
        layout, rank_local = manifest.details["layout"], manifest.details["rank_local"]
        if rank_local and layout != self._layout:
            raise UsageError(
                f"{reader.path} has state that differs by rank, such as {rank_local}, so it fits "
                "only the layout that saved it: replicas whose device_mesh has the shape "
                f"{layout['mesh']}, with the model split in the same way. Use that layout, or "
                "read the weights with dcp.load and use another checkpoint_dir"
            )
        return sharded.read_trees(reader, self._state, self._mesh, layout == self._layout)
