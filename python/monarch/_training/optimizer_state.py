"""A *named* state dict is an optimizer's `state_dict`, with names for its parameters' indices.

Torch numbers the parameters in the order in which the script lists them, which another script or
another plan need not share. This module also loads an optimizer's state without torch's casts.
"""

import collections
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from monarch._base.errors import UsageError

#: The keys and indices that lead to a value in nested containers.
TreePath = tuple[Any, ...]

_NAMES_SHOWN_MAX = 5


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    groups = getattr(optimizer, "param_groups", ())
    return [parameter for group in groups for parameter in group["params"]]


def with_wrapped(optimizer: Optimizer) -> list[Optimizer]:
    """Lists the optimizer and those that it wraps, as Lookahead wraps one."""
    found = [optimizer]
    for wrapper in found:
        for value in vars(wrapper).values():
            members = value if isinstance(value, list | tuple) else [value]
            for member in members:
                if isinstance(member, Optimizer) and member not in found:
                    found.append(member)
    return found


def named_state_dict(optimizer: Optimizer, names: Mapping[Tensor, str]) -> Any:
    """Returns the named state dict. One that is not laid out as torch's own stays as it is."""
    state_dict = optimizer.state_dict()
    names_by_index = dict(enumerate(names[parameter] for parameter in parameters_of(optimizer)))
    has_torch_layout = names_by_index and _listed_parameters(state_dict) == list(names_by_index)
    if not has_torch_layout or state_dict["state"].keys() & names_by_index.values():
        return state_dict
    return _replace_keys(state_dict, names_by_index)


def is_named(state_dict: Any) -> bool:
    listed = _listed_parameters(state_dict)
    return bool(listed) and all(isinstance(key, str) for key in listed)


def has_only_parameter_state(state_dict: Any) -> bool:
    """Tells whether it is named and, as those of torch's optimizers, holds nothing of its own."""
    return (
        is_named(state_dict)
        and state_dict.keys() == {"state", "param_groups"}
        and state_dict["state"].keys() <= {*_listed_parameters(state_dict)}
    )


def load_named_state_dict(
    optimizer: Optimizer, state_dict: Any, names: Mapping[Tensor, str]
) -> None:
    """Loads what `named_state_dict` gave. A group may list its parameters in another order now."""
    if is_named(state_dict):
        stored_order = _listed_parameters(state_dict)
        own_order = [names[parameter] for parameter in parameters_of(optimizer)]
        if sorted(stored_order) != sorted(own_order):
            different = sorted({*stored_order} ^ {*own_order})[:_NAMES_SHOWN_MAX]
            raise UsageError(f"the optimizer's state is for other parameters, such as {different}")
        for group, stored in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
            _match_group(stored, group, names)
        if own_order != stored_order and state_dict.keys() - {"state", "param_groups"}:
            raise UsageError(
                "the optimizer has its parameters in another order than the stored one had, and "
                "its state_dict() has entries that may depend on it. List them in the same order"
            )
        indices = {name: index for index, name in enumerate(own_order)}
        state_dict = _replace_keys(state_dict, indices)
    load_without_casts(optimizer, state_dict, [()] if _listed_parameters(state_dict) else [])


def load_without_casts(optimizer: Optimizer, state_dict: Any, paths: Iterable[TreePath]) -> None:
    """Calls the optimizer's own `load_state_dict`, and undoes what torch does to the state there.

    Torch gives each tensor its parameter's type, as when it rounds float32 moments to bfloat16.
    It also garbles strings, and drops a deque's `maxlen`. `paths` lead to the parts of
    `state_dict` that have torch's layout and list this optimizer's parameters.
    """
    # The optimizer's own code may take entries out while it loads.
    given = {path: _copy_containers(value_at(state_dict, path).get("state")) for path in paths}
    optimizer.load_state_dict(state_dict)
    if not any(given.values()):
        return
    saved_again = optimizer.state_dict()
    parameters = parameters_of(optimizer)
    for path, given_states in given.items():
        part = value_at(saved_again, path)
        if not given_states or _listed_parameters(part) != list(range(len(parameters))):
            continue
        for member in with_wrapped(optimizer):
            live_states = getattr(member, "state", {})
            for index, parameter in enumerate(parameters):
                if parameter in live_states:
                    saved_state = part["state"].get(index)
                    _undo_casts(live_states[parameter], saved_state, given_states.get(index))


def value_at(tree: Any, path: TreePath) -> Any:
    """Returns the value at the end of the path, or None if the tree has no such path."""
    try:
        for key in path:
            tree = tree[key]
    except (LookupError, TypeError):
        return None
    return tree


def _match_group(
    stored: dict[str, Any], group: dict[str, Any], names: Mapping[Tensor, str]
) -> None:
    """Puts a stored group's parameters in the order of `group`, as torch pairs them by position."""
    members = [names[parameter] for parameter in group["params"]]
    if moved := sorted({*members} ^ {*stored["params"]})[:_NAMES_SHOWN_MAX]:
        raise UsageError(f"the optimizer's state has {moved} in other groups than the script has")
    if "param_names" in stored:
        given_names = dict(zip(stored["params"], stored["param_names"], strict=True))
        stored["param_names"] = [given_names[name] for name in members]
    stored["params"] = members
    for key, value in group.items():
        if isinstance(value, Tensor) and isinstance(stored.get(key), Tensor):
            stored[key] = stored[key].to(value.device)


def _undo_casts(live: Any, saved: Any, given: Any) -> Any:
    """Returns what the optimizer should hold in the place of `live`. Dicts and lists are changed.

    `saved` is what the optimizer's `state_dict` makes of `live`, so it should equal `given`. If
    `saved` has another type than `live`, the optimizer converts this state on purpose.
    """
    values = live, saved, given
    if all(isinstance(each, Tensor) for each in values):
        return given.to(live.device) if live.dtype == saved.dtype != given.dtype else live
    if isinstance(live, str) and isinstance(given, str):
        return given
    if all(type(each) is tuple for each in values):
        return tuple(_undo_casts(*map(list, values)))
    if all(type(each) is collections.deque for each in values):
        return collections.deque(_undo_casts(*map(list, values)), given.maxlen or live.maxlen)
    keys: Iterable[Any] = ()
    if isinstance(live, MutableMapping) and isinstance(saved, dict) and isinstance(given, dict):
        keys = live.keys() & saved.keys() & given.keys()
    elif all(isinstance(each, list) for each in values):
        keys = range(min(map(len, values)))
    for key in keys:
        restored = _undo_casts(live[key], saved[key], given[key])
        if restored is not live[key]:
            live[key] = restored
    return live


def _copy_containers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy_containers(each) for key, each in value.items()}
    return list(map(_copy_containers, value)) if type(value) is list else value


def _listed_parameters(state_dict: Any) -> list[Any]:
    """Lists what the groups call their parameters, or nothing unless the layout is torch's."""
    if not (isinstance(state_dict, dict) and isinstance(state_dict.get("state"), dict)):
        return []
    groups = state_dict.get("param_groups")
    if not isinstance(groups, list) or not all(isinstance(each, dict) for each in groups):
        return []
    keys = [key for group in groups for key in group.get("params", ())]
    return keys if all(isinstance(key, int | str) for key in keys) else []


def _replace_keys(state_dict: dict[str, Any], new_keys: Mapping[Any, Any]) -> dict[str, Any]:
    return state_dict | {
        "state": {new_keys.get(key, key): value for key, value in state_dict["state"].items()},
        "param_groups": [
            group | {"params": [new_keys[key] for key in group["params"]]}
            for group in state_dict["param_groups"]
        ],
    }
