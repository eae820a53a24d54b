"""This module reduces the overloads of `ProcessGroup`'s methods to the form that torch calls."""

from typing import Any

from torch.distributed.distributed_c10d import ReduceOp

_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}


class Signature:
    """A `Signature` describes the overloads of one collective.

    Its full form is the operands by position, and then an `options` object.

    An operand is given as its keywords, after a "*" for each list that is around its tensors in the
    full form. `shorthands` are the parameters that may take the place of the options.
    """

    def __init__(self, options: type[Any], *operands: str, shorthands: str = "") -> None:
        self._options = options
        self._operands = [(each.count("*"), each.lstrip("*").split()) for each in operands]
        self._shorthands = shorthands.split()

    def to_full_form(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
        """Returns a call's arguments in the full form. It takes what it uses out of `keywords`."""
        rest = list(arguments)
        operands = []
        for depth, names in self._operands:
            name = next((name for name in names if name in keywords), None)
            if not rest and name is None:
                raise TypeError(f"the argument {names[0]!r} is missing")
            operands.append(_nested(rest.pop(0) if rest else keywords.pop(name or ""), depth))
        if rest and isinstance(rest[0], self._options):
            options = rest.pop(0)
        elif "opts" in keywords:
            options = keywords.pop("opts")
        else:
            options = self._options()
            for name in self._shorthands:
                value = rest.pop(0) if rest else keywords.pop(name, None)
                if isinstance(value, ReduceOp.RedOpType):
                    value = ReduceOp(value)
                if value is not None:
                    setattr(options, _FIELDS[name], value)
        if rest or keywords:
            raise TypeError(f"unexpected arguments: {[*rest, *keywords]}")
        return *operands, options


def _nested(operand: Any, depth: int) -> Any:
    """Wraps it in lists up to `depth`. An empty list, which non-root ranks give, stays as it is."""
    inner = operand
    while isinstance(inner, list | tuple):
        if not inner:
            return operand
        inner = inner[0]
        depth -= 1
    for _ in range(depth):
        operand = [operand]
    return operand
