"""A step that is recorded, and from then on sent as one instruction."""

import functools
import gc
import types
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from monarch._native import TensorRef
from monarch.tensor_engine import _settings
from monarch.tensor_engine._controller import engine
from monarch.tensor_engine._controller.engine import Holds, Lane, numbers, turns
from monarch.tensor_engine._controller.mesh import active_mesh
from monarch.tensor_engine._controller.streams import get_active_stream
from monarch.tensor_engine._controller.tasks import place_of
from monarch.tensor_engine._controller.tensor import Tensor, native_layout, wrap
from monarch.tensor_engine._replay.call_tracer import Trace
from monarch.tensor_engine._replay.guards import (
    ReplayGuards,
    are_alike,
    generator_states,
    signature,
)
from monarch.tensor_engine._worker.worker import tell_machine

_SIGNATURES_MAX = 32  # that a step remembers; the least recently used goes
# After so many recordings in a row that were of no use, it records more and more rarely.
_TRIES, _PAUSE_MAX = 6, 256


class Recording:
    """One call of the step."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.lane: Lane | None = None
        self.surroundings = ReplayGuards(function)
        self.obstacle = ""
        self._used: dict[int, weakref.ref[Any]] = {}
        self._made: list[weakref.ref[TensorRef]] = []

    def use(self, lane: Lane) -> None:
        if self.lane is None:
            self.lane = lane
            lane.native.begin_tape()
        elif lane is not self.lane:
            raise NotImplementedError(
                "a step that is replayed must stay on one stream and proc mesh"
            )

    def note(self, inputs: list[Any], made: list[TensorRef]) -> None:
        self._used.update({each._ref.id: weakref.ref(each) for each in inputs})
        self._made += (weakref.ref(ref) for ref in made if not any(ref is x._ref for x in inputs))

    def run(self, call: Callable[[list[Any]], Any], arguments: list[Any]) -> Any:
        """The step gets aliases, so that an argument is not taken for a tensor that it captures."""
        aliases = [each.detach() for each in arguments]
        generators = generator_states()
        Holds.recording = self
        try:
            engine.apply_holds()
            with self.surroundings.watching():
                result = call(aliases)
            result = pytree.tree_map_only(Tensor, Tensor.detach, result)
        except BaseException:
            if self.lane:
                self.lane.native.end_tape([], [])
            raise
        finally:
            Holds.recording = None
            engine.apply_holds()
        self.obstacle = self.obstacle or self.surroundings.trace.obstacle
        if self.lane is None:
            self.obstacle = "it issues no operation"
        else:
            self._end(self.lane, aliases, result)
        if generators != generator_states():
            self.obstacle = "it draws random numbers in the controller"
        return result

    def _end(self, lane: Lane, arguments: list[Any], result: Any) -> None:
        leaves, self._structure = pytree.tree_flatten(result)
        self._values = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        made = {ref.id for weak in self._made if (ref := weak())}
        used = [each for weak in self._used.values() if isinstance(each := weak(), Tensor)]
        owners = [
            t for t in used if t.is_leaf and isinstance(t.grad, Tensor) and t.grad._ref.id in made
        ]
        self._owners: list[Any] = [*map(weakref.ref, owners)]
        results = [
            each._ref for each in (*leaves, *(t.grad for t in owners)) if isinstance(each, Tensor)
        ]
        self.tape, self.tasks = lane.native.end_tape(
            [each._ref.id for each in arguments], [ref.id for ref in results]
        )
        self.captured = [self._used[each] for each in self.tape.inputs[len(arguments) :]]
        self.surroundings.tensors = self.captured
        del used, owners
        if self._keeps(others := {*self.tape.made} - {ref.id for ref in results}):
            gc.collect()
            if self._keeps(others):
                self.obstacle = "it keeps a tensor that it does not return"
        inputs = [*arguments, *(weak() for weak in self.captured)]
        if any(weak() is None for weak in self.captured):
            self.obstacle = "it uses a tensor that then goes away"
        if any(isinstance(each, torch.Tensor) for each in self._values):
            self.obstacle = "it returns a local tensor"
        storages = [None if each is None else each._ref.storage for each in inputs]
        self._results = []
        for ref in results:
            base = next((n for n, storage in enumerate(storages) if storage is ref.storage), -1)
            self._results.append((native_layout(ref.layout), ref.mesh, ref.mesh._id, base))
            self.surroundings.has_offsets |= 0 <= base < len(arguments)
            storages.append(ref.storage)

    def _keeps(self, ids: set[int]) -> bool:
        return any((ref := weak()) and ref.id in ids for weak in self._made)

    def repeats(self, other: "Recording") -> bool:
        if self.obstacle or other.obstacle or self.lane is not other.lane:
            return False
        is_same = self.tape.does_the_same_as(other.tape) and self.tasks == other.tasks
        return (
            is_same
            and self._structure == other._structure
            and are_alike(self._values, other._values)
        )

    def define(self) -> None:
        assert self.lane
        self._id = next(numbers)
        tape = self.tape
        self.lane.before.append(
            (tell_machine, "define_tape", self._id, tape.words, tape.results, self.tasks)
        )
        weakref.finalize(self, self.lane.after.append, (tell_machine, "forget_tape", self._id))

    @turns.sharing
    def replay(self, arguments: list[Any]) -> Any:
        assert self.lane
        inputs: list[Any] = [*arguments, *(weak() for weak in self.captured)]
        for each, is_written in zip(inputs, self.tape.written, strict=True):
            if each._ref.storage.objection(is_written):
                place_of("the step", [("a tensor that it uses", each, is_written)])
            if is_written and isinstance(each, Tensor):
                each._ref.storage.is_watched = False
                torch.autograd.graph.increment_version(each)
        self.lane.admit()
        refs = self.lane.native.replay(
            self._id, self.tape, [each._ref for each in inputs], self._results
        )
        made = map(wrap, refs)
        leaves = [next(made) if value is Tensor else value for value in self._values]
        for owner, gradient in zip(self._owners, made, strict=True):
            owner().grad = gradient
        return pytree.tree_unflatten(leaves, self._structure)


class _Form:
    """What is known of the step for one signature."""

    def __init__(self) -> None:
        self.last: Recording | None = None
        self.state: list[Any] | None = None  # in which `last` can be replayed
        self.misses = self.pause = 0


class Replayed:
    """It runs as it is until two calls in a row have issued the same. Then it is replayed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._forms: OrderedDict[object, _Form] = OrderedDict()
        #: How many calls were one message.
        self.replays = 0
        functools.update_wrapper(self, function, updated=())

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if turns.is_held_here() and Holds.recording:
            return self._function(*args, **kwargs)
        engine.follow_settings()
        leaves, structure = pytree.tree_flatten((args, kwargs))
        arguments = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        settings = (
            active_mesh(),
            get_active_stream(),
            torch.is_grad_enabled(),
            *_settings.current(),
            *_settings.of_the_controller(),
        )
        casts = (
            torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")
        )
        key = structure, *settings, *casts, *map(signature, leaves)
        form = self._forms[key] = self._forms.pop(key, _Form())
        if len(self._forms) > _SIGNATURES_MAX:
            self._forms.popitem(last=False)
        last, known = form.last, form.state  # which another thread may replace
        state = last.surroundings.state(leaves) if last and (known or not form.pause) else None
        if last and known and state and are_alike(state, known):
            self.replays, form.misses = self.replays + 1, 0
            return last.replay(arguments)

        def call(tensors: list[Any]) -> Any:
            given = iter(tensors)
            own = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            args, kwargs = pytree.tree_unflatten(own, structure)
            return self._function(*args, **kwargs)

        if form.pause or turns.is_held_here() or not Trace.is_possible():
            form.pause = max(form.pause - 1, 0)
            return pytree.tree_map_only(Tensor, Tensor.detach, call(arguments))
        recording = Recording(self._function)
        with turns.exclusive():
            result = recording.run(call, arguments)
        repeats = last and recording.repeats(last)
        is_steady = repeats and state and recording.surroundings.is_unchanged(state, leaves)
        obstacle = last.surroundings.obstacle() if last else ""
        if is_steady:
            recording.define()
        form.last, form.state = recording, state if is_steady else None
        self._count_miss(form, recording.obstacle or obstacle)
        return result

    def _count_miss(self, form: _Form, obstacle: str) -> None:
        form.misses += 1
        if form.misses == _TRIES:
            cause = (
                obstacle
                or "each call differs, as by an iterator or a learning rate that is no tensor"
            )
            warnings.warn(f"this step is not replayed, since {cause}", stacklevel=3)
        if form.misses >= _TRIES and form.misses % 2 == 0:
            form.pause = min(2 ** (form.misses - _TRIES + 1), _PAUSE_MAX)


def replayed(function: Callable[..., Any]) -> Replayed:
    """Makes a step one message for each call. Its results are detached."""
    return Replayed(function)
