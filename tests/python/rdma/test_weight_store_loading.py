"""A pull gives what `load_state_dict` would, and reports only a version that the model runs."""

import copy
import threading

import pytest
import torch
from hosts import PATIENCE_S
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close
from weights import build, filled

from monarch.rdma import WeightStore

INPUT = torch.linspace(-1, 1, 8).view(2, 4)


@pytest.fixture(scope="module")
def store():
    store = WeightStore()
    yield store
    store.close().get(timeout=PATIENCE_S)


def publish(store, state):
    return store.publish(state).get(timeout=PATIENCE_S)


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)


class Derives(Layer):
    def __init__(self):
        super().__init__()
        self.derive()
        self.register_load_state_dict_post_hook(Derives.derive)

    def derive(self, keys=None):
        self.register_buffer("doubled", 2 * self.weight.detach(), persistent=False)

    def forward(self, x):
        return x @ self.doubled


class Edits(Layer):
    """It changes what it is given, in place, and keeps it."""

    kept = torch.zeros(4)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.kept = state[f"{prefix}bias"].mul_(3)
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, x):
        return super().forward(x) + self.kept


class Upgrades(Layer):
    """It reads checkpoints of `Layer`, which have another name and an older format."""

    _version = 2

    def __init__(self):
        super().__init__()
        self.shift, self.bias = self.bias, None

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata["version"] < 2:
            state[f"{prefix}shift"] = -state.pop(f"{prefix}bias")
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def forward(self, x):
        return super().forward(x) + self.shift


class HasExtraState(Layer):
    def __init__(self):
        super().__init__()
        self.settings = {"scale": torch.rand(()).item()}

    def get_extra_state(self):
        return self.settings

    def set_extra_state(self, state):
        self.settings = state

    def forward(self, x):
        return super().forward(x) * self.settings["scale"]


class SavesCopies(Layer):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        for name, each in self.named_parameters():
            destination[prefix + name] = each.detach().half()


class Overrides(Layer):
    def load_state_dict(self, state):
        super().load_state_dict({name: each.flip(0) for name, each in state.items()})


def normed(norm):
    return lambda: norm(Layer())


def nested(make, wrap=lambda layer: layer):
    return lambda: nn.Sequential(wrap(make()), nn.BatchNorm1d(4))


@pytest.mark.parametrize(
    "make_trained, make_served",
    [
        *((nested(kind),) * 2 for kind in (Derives, Edits, HasExtraState, SavesCopies)),
        (Overrides, Overrides),
        (nested(Layer), nested(Upgrades)),
        (nested(Upgrades),) * 2,
        (nested(Derives), nested(Derives, checkpoint_wrapper)),
        (normed(nn.utils.spectral_norm),) * 2,
        (normed(nn.utils.parametrizations.weight_norm),) * 2,
    ],
)
def test_a_pull_gives_what_load_state_dict_does(store, make_trained, make_served):
    trained, pulled, loaded = make_trained(), make_served().eval(), make_served().eval()
    trained(INPUT)
    state = {name: copy.deepcopy(trained.state_dict()) for name in ("published", "loaded")}
    version = publish(store, state["published"])
    assert [store.pull(pulled).get() for _ in range(2)] == [version] * 2
    for _ in range(3):  # so that the version's memory is used again
        publish(store, make_trained().state_dict())
    loaded.load_state_dict(state["loaded"])
    assert_close(pulled(INPUT), loaded(INPUT), rtol=0, atol=0)


def test_a_hook_sees_names_as_they_are_under_the_models_wrappers(store):
    trained, served = nested(Layer)(), nested(Upgrades)()
    publish(store, trained.state_dict())
    store.pull(torch.compile(served, backend="eager")).get()
    assert torch.equal(served[0].shift, -trained[0].bias)


def test_a_model_that_saves_only_some_weights_takes_only_those(store):
    class Adapter(Derives):
        def state_dict(self):
            return {"weight": self.weight.detach()}

    trained, served = Adapter(), Adapter()
    publish(store, trained.state_dict())
    store.pull(served).get()
    assert torch.equal(served(INPUT), trained(INPUT))


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"2.bias": None}, ValueError, "the model has 2.bias, which the version lacks"),
        ({"3.bias": torch.ones(4)}, ValueError, "the version has 3.bias, which the model lacks"),
        ({"2.bias": torch.ones(5)}, ValueError, "size mismatch for 2.bias"),
        ({"2.bias": torch.zeros(4)}, ZeroDivisionError, "division"),
    ],
)
def test_a_pull_that_fails_in_load_state_dict_is_undone(store, change, error, message):
    def make():
        model = nn.Sequential(Derives(), HasExtraState(), Layer())
        model.register_load_state_dict_post_hook(lambda *_: 1 / model[2].bias[0].item() and None)
        return model

    before = (served := make())(INPUT)
    state = make().state_dict() | change
    publish(store, {name: each for name, each in state.items() if each is not None})
    with pytest.raises(error, match=message):
        store.pull(served).get()
    assert torch.equal(served(INPUT), before)


def test_a_models_own_state_dict_stands_for_the_model(store):
    trained, served = nested(Derives)().eval(), nested(Derives)().eval()
    publish(store, trained.state_dict())
    store.pull(state := served.state_dict()).get()
    assert torch.equal(served(INPUT), trained(INPUT))
    assert_close(state, trained.state_dict(), rtol=0, atol=0)


def test_a_dict_that_would_leave_its_model_behind_is_refused(store):
    publish(store, (trained := Layer()).state_dict())
    with pytest.raises(ValueError, match="in use by a Derives"):
        store.pull({"weight": (hooked := Derives()).weight}, strict=False)
    assert not torch.equal(hooked.weight, trained.weight)
    stale = (cast := Layer()).state_dict()
    cast.double()
    with pytest.raises(ValueError, match="holds copies"):
        store.pull(stale)
    del cast
    with pytest.raises(ValueError, match="holds copies"):
        store.pull(copies := (copier := SavesCopies()).state_dict())
    store.pull(dict(copies)).get()
    assert torch.equal(copies["bias"], trained.bias.half())
    assert not torch.equal(copier.bias.half(), trained.bias.half())


def test_a_version_is_what_the_tensors_held_when_publish_returned(store):
    state, futures = filled(0, 1 << 20), []
    for _ in range(4):
        futures.append(store.publish(state))
        for each in state.values():
            each.add_(1)
    assert [future.get() - futures[0].get() for future in futures] == [0, 1, 2, 3]
    store.pull(state).get()
    assert_close(state, filled(3, 1 << 20), rtol=0, atol=0)


def test_the_same_version_is_loaded_again_after_the_model_has_changed(store):
    version, served = publish(store, build(1).state_dict()), build(2)
    store.pull(served).get()
    served[0].weight.data.zero_()
    assert store.pull(served).get() == version
    assert_close(served.state_dict(), build(1).state_dict(), rtol=0, atol=0)


def test_a_model_cannot_run_until_its_pull_has_ended_or_is_cancelled(store):
    version, served = publish(store, Layer().state_dict()), Layer()
    before, waiting = served(INPUT), store.pull(served, version + 1)
    with pytest.raises(RuntimeError, match="a pull into this model has not ended"):
        served(INPUT)
    with pytest.raises(RuntimeError, match="an earlier pull into these tensors"):
        store.pull(served, version)
    assert waiting.cancel() and torch.equal(served(INPUT), before)
    pulls = [store.pull(served, version + 1) for _ in range(2)]
    publish(store, (trained := Layer()).state_dict())
    assert pulls[1].get(timeout=PATIENCE_S) == version + 1
    assert torch.equal(served(INPUT), trained(INPUT))


def test_a_pull_that_has_begun_to_load_cannot_be_cancelled(store):
    began, may_end = threading.Event(), threading.Event()
    version, served = publish(store, Layer().state_dict()), Layer()
    served.register_load_state_dict_post_hook(
        lambda *_: began.set() or (may_end.wait(PATIENCE_S) and None)
    )
    pulling = store.pull(served)
    assert began.wait(PATIENCE_S) and not pulling.cancel()
    may_end.set()
    assert pulling.get(timeout=PATIENCE_S) == version


def test_a_pull_fails_if_the_models_tensors_were_replaced_while_it_waited(store):
    pulling = store.pull(served := Layer(), publish(store, Layer().state_dict()) + 1)
    served.double()
    publish(store, Layer().state_dict())
    with pytest.raises(RuntimeError, match="were replaced"):
        pulling.get(timeout=PATIENCE_S)


def test_a_tensor_whose_storage_was_freed_is_refused(store):
    (freed := torch.ones(4)).untyped_storage().resize_(0)
    for method in store.publish, store.pull:
        with pytest.raises(ValueError, match="storage of a has been freed"):
            method({"a": freed})


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
def test_a_pull_loads_a_torchscript_module(store):
    trained, scripted = (
        nn.Sequential(nn.Linear(4, 4)),
        torch.jit.script(nn.Sequential(nn.Linear(4, 4))),
    )
    version = publish(store, trained.state_dict())
    assert store.pull(scripted, version).get(timeout=PATIENCE_S) == version
    assert_close(scripted(INPUT), trained(INPUT))


def test_the_search_for_a_state_dicts_module_reads_no_other_modules_weights(store):
    class Remote(torch.Tensor):
        """Like a weight of the Hugging Face Trainer's model, which each use fetches."""

        def untyped_storage(self):
            raise AssertionError("it was fetched")

    other = nn.Module()
    other.register_buffer("weight", torch.empty(2, device="meta").as_subclass(Remote))
    trained, served = nn.Linear(2, 2), nn.Linear(2, 2)
    publish(store, trained.state_dict())
    store.pull(served.state_dict()).get()
    assert torch.equal(served.weight, trained.weight)
