"""An optimizer's own `state_dict`, with its parameters' names in the place of their numbers, which
depend on how the script lists them."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from monarch._base.errors import UsageError


def parameters_of(each: Any) -> list[Tensor]:
    groups = getattr(each, "param_groups", ()) if isinstance(each, Optimizer) else ()
    return [parameter for group in groups for parameter in group["params"]]


def named_state(optimizer: Optimizer, names: Mapping[Tensor, str]) -> Any:
    """One that is not laid out as torch's own stays as it is."""
    tree, parameters = optimizer.state_dict(), parameters_of(optimizer)
    if any(parameter not in names for parameter in parameters):
        raise UsageError("the optimizer has got a parameter that steps() was not given at first")
    labels = dict(enumerate(names[parameter] for parameter in parameters))
    if _listed(tree) != list(labels) or tree["state"].keys() & labels.values():
        return tree
    return _relabel(tree, labels)


def load_named_state(
    optimizer: Optimizer, tree: Any, names: Mapping[Tensor, str], groups_at_first: int
) -> None:
    stored = _listed(tree)
    if stored and all(isinstance(each, str) for each in stored):
        _match_groups(optimizer, tree, names, groups_at_first)
        own = [names[parameter] for parameter in parameters_of(optimizer)]
        if own != stored and tree.keys() - {"state", "param_groups"}:
            raise UsageError(
                "the optimizer has its parameters in another order than the stored one had, and "
                "its state_dict() has entries that may depend on it. List them in the same order"
            )
        tree = _relabel(tree, {name: number for number, name in enumerate(own)})
    # An optimizer's own code may take entries out while it loads.
    expected = _copy_of_nest(tree["state"]) if stored else {}
    optimizer.load_state_dict(tree)
    parameters = parameters_of(optimizer)
    if expected and _listed(loaded := optimizer.state_dict()) == list(range(len(parameters))):
        for number, parameter in enumerate(parameters):
            if parameter in optimizer.state:
                own_state = optimizer.state[parameter]
                _undo_casts(own_state, loaded["state"].get(number), expected.get(number))


def _match_groups(
    optimizer: Optimizer, tree: Any, names: Mapping[Tensor, str], groups_at_first: int
) -> None:
    parameters = {name: parameter for parameter, name in names.items()}
    if len(optimizer.param_groups) >= groups_at_first:  # the others were added in the loop
        for group in tree["param_groups"][len(optimizer.param_groups) :]:
            added = [(name, parameters[name]) for name in group["params"]]
            is_named = "param_names" in group
            optimizer.add_param_group({"params": added if is_named else list(dict(added).values())})
    own_names, stored = [names[each] for each in parameters_of(optimizer)], _listed(tree) or []
    if sorted(stored) != sorted(own_names):
        different = sorted({*stored} ^ {*own_names})[:5]
        raise UsageError(f"the optimizer's state is for other parameters, such as {different}")
    for own, group in zip(optimizer.param_groups, tree["param_groups"], strict=True):
        members = [names[parameter] for parameter in own["params"]]
        if moved := sorted({*members} ^ {*group["params"]})[:5]:
            raise UsageError(
                f"the optimizer's state has {moved} in other groups than the script has"
            )
        if "param_names" in group:
            given = dict(zip(group["params"], group["param_names"], strict=True))
            group["param_names"] = [given[name] for name in members]
        group["params"] = members  # torch pairs the parameters by position
        for key, value in own.items():
            if isinstance(value, Tensor) and isinstance(group.get(key), Tensor):
                group[key] = group[key].to(value.device)


def _undo_casts(live: Any, loaded: Any, stored: Any) -> None:
    """Torch gives all state its parameter's type, as when it rounds fp32 moments to bf16, and it
    garbles strings. `loaded` is what `state_dict` now makes of `live`, so it should be `stored`."""
    if isinstance(live, MutableMapping) and isinstance(loaded, dict) and isinstance(stored, dict):
        keys: Any = live.keys() & loaded.keys() & stored.keys()
    elif isinstance(live, list) and isinstance(loaded, list) and isinstance(stored, list):
        keys = range(min(len(live), len(loaded), len(stored)))
    else:
        return
    for key in keys:
        own, now, wanted = live[key], loaded[key], stored[key]
        if all(isinstance(each, Tensor) for each in (own, now, wanted)):
            if own.dtype == now.dtype != wanted.dtype:
                live[key] = wanted.to(own.device)
        elif isinstance(own, str) and isinstance(wanted, str):
            live[key] = wanted
        elif all(type(each) is tuple for each in (own, now, wanted)):
            _undo_casts(items := list(own), list(now), list(wanted))
            live[key] = tuple(items)
        else:
            _undo_casts(own, now, wanted)


def _copy_of_nest(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy_of_nest(each) for key, each in value.items()}
    return list(map(_copy_of_nest, value)) if type(value) is list else value


def _listed(tree: Any) -> list[Any] | None:
    """What its groups call their parameters, if it has torch's usual form."""
    if not (isinstance(tree, dict) and isinstance(tree.get("state"), dict)):
        return None
    groups = tree.get("param_groups")
    if not isinstance(groups, list) or not all(isinstance(each, dict) for each in groups):
        return None
    keys = [key for group in groups for key in group.get("params", ())]
    return keys if all(isinstance(key, int | str) for key in keys) else None


def _relabel(tree: dict[str, Any], labels: Mapping[Any, Any]) -> dict[str, Any]:
    return tree | {
        "state": {labels.get(key, key): value for key, value in tree["state"].items()},
        "param_groups": [
            group | {"params": [labels[key] for key in group["params"]]}
            for group in tree["param_groups"]
        ],
    }
