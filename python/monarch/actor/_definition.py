"""This module has what actor classes are written with, and what callers need to know of them."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from functools import cached_property
from types import FunctionType
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    NamedTuple,
    ParamSpec,
    Protocol,
    TypeVar,
    overload,
)

from monarch._runtime.callbacks import is_async, layers, refuse_generator
from monarch._runtime.execution.runner import EndpointMethod
from monarch._runtime.serialization.pickling import dumps

if TYPE_CHECKING:
    from monarch._runtime.channel import Port
    from monarch.actor._actor_mesh import MeshOfActors as _Handle
    from monarch.actor._endpoint import Endpoint
else:
    _Handle = object

_P = ParamSpec("_P")
_R = TypeVar("_R")

_HOOKS = "__cleanup__", "__supervise__", "_handle_undeliverable_message"


# To a type checker, `spawn` returns the class itself, so the class also has a mesh's methods.
class Actor(_Handle):
    """Actor classes derive from this one. They need not call `super().__init__()`."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _check_attributes(cls, _attributes_of(cls))

    @cached_property
    def logger(self) -> logging.Logger:
        logger = logging.getLogger(type(self).__name__)
        logger.setLevel(logging.DEBUG)
        return logger


@dataclass(repr=False, eq=False)
class EndpointProperty(EndpointMethod, Generic[_P, _R]):
    """This is a method that other actors can call. On a mesh of the class, it is an `Endpoint`."""

    _propagate: Any = None

    def __get__(self, instance: object, owner: type | None = None) -> "Endpoint[_P, _R]":
        return self  # type: ignore[return-value]


def _attributes_of(cls: type) -> dict[str, Any]:
    """Returns the attributes of the class and its bases, apart from those of `object`."""
    bases = reversed(cls.__mro__[:-1])
    return {name: value for base in bases for name, value in vars(base).items()}


def _check_attributes(cls: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        if name in _HOOKS:
            refuse_generator(value, f"{cls.__name__}.{name}")
        _, *wrapped = layers(value)
        if any(isinstance(layer, EndpointProperty) for layer in wrapped):
            raise ValueError(
                f"{cls.__name__}.{name} has a decorator above @endpoint, which hides the endpoint: "
                "put @endpoint first"
            )


class _Decorator(Protocol):
    """This is the type of `endpoint(...)` without a response port."""

    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, _P], Coroutine[Any, Any, _R]], /
    ) -> EndpointProperty[_P, _R]: ...
    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, _P], _R], /
    ) -> EndpointProperty[_P, _R]: ...


class _PortDecorator(Protocol):
    """This is the type of `endpoint(explicit_response_port=True)`."""

    def __call__(
        self, method: Callable[Concatenate[Any, "Port[_R]", _P], Awaitable[None] | None], /
    ) -> EndpointProperty[_P, _R]: ...


class _EndpointDecorator:
    """`@endpoint` lets other actors call a method.

    With `explicit_response_port=True`, the method answers through a `Port`, its first argument.
    `@concurrent_endpoint` runs each call as a task, and lets the next message start meanwhile.
    """

    def __init__(self, concurrent: bool) -> None:
        self._concurrent = concurrent

    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, _P], Coroutine[Any, Any, _R]], /
    ) -> EndpointProperty[_P, _R]: ...
    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, _P], _R], /
    ) -> EndpointProperty[_P, _R]: ...
    @overload
    def __call__(
        self,
        /,
        *,
        explicit_response_port: Literal[True],
        propagate: Any = None,
        instrument: bool = True,
    ) -> _PortDecorator: ...
    @overload
    def __call__(
        self,
        /,
        *,
        explicit_response_port: Literal[False] = False,
        propagate: Any = None,
        instrument: bool = True,
    ) -> _Decorator: ...
    def __call__(
        self,
        method: Any = None,
        /,
        *,
        explicit_response_port: bool = False,
        propagate: Any = None,
        instrument: bool = True,
    ) -> Any:
        def decorate(method: Any) -> EndpointProperty[Any, Any]:
            if not callable(method) or isinstance(method, staticmethod):
                raise ValueError(
                    "an endpoint is one plain method, with one endpoint decorator, "
                    "and not a static method, a class method or a property"
                )
            name = getattr(method, "__name__", repr(method))
            refuse_generator(method, f"the endpoint {name}")
            if self._concurrent and not is_async(method):
                raise ValueError(f"concurrent_endpoint needs an async def, not {name}")
            return EndpointProperty(method, explicit_response_port, self._concurrent, propagate)

        return decorate if method is None else decorate(method)


endpoint = _EndpointDecorator(concurrent=False)
concurrent_endpoint = _EndpointDecorator(concurrent=True)

#: Each entry has a parameter's name, its kind and whether it has a default.
Parameters = tuple[tuple[str, int, bool], ...]


def parameters_of(method: Callable[..., Any]) -> Parameters:
    found = inspect.signature(method).parameters.values()
    return tuple((p.name, int(p.kind), p.default is not p.empty) for p in found)


def _has_one_kind(method: object) -> bool:
    """Tells whether the method is surely sync, or surely async.

    An `async def` under a sync decorator suits both kinds of actor, since the decorator may run it.
    """
    return inspect.iscoroutinefunction(method) or not is_async(method)


def pickle_propagate(propagate: object) -> bytes:
    """Pickles it on its own, so that a handle can be unpickled without torch."""
    return b"" if propagate is None else dumps(propagate)


def check_arguments(
    what: str, parameters: Parameters, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Raises TypeError if the arguments, which include `self`, do not fit the parameters."""
    signature = inspect.Signature(
        [
            inspect.Parameter(name, kind, default=None if optional else inspect.Parameter.empty)  # type: ignore[arg-type]
            for name, kind, optional in parameters
        ]
    )
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{what}: {error}") from None


class EndpointSpec(NamedTuple):
    """This is what a caller needs to know of one endpoint."""

    parameters: Parameters
    takes_port: bool
    pickled_propagate: bytes


class Interface(NamedTuple):
    """An interface is an actor class as its callers see it.

    Handles carry it, so that their holders need not import the class.
    """

    class_name: str
    is_async: bool
    endpoints: dict[str, EndpointSpec]
    #: The class's other attributes. Only plain methods have parameters.
    others: dict[str, Parameters | None]

    @staticmethod
    def of(cls: type) -> "Interface":
        """Describes a class, or raises ValueError if it mixes sync and async."""
        attributes = _attributes_of(cls)
        _check_attributes(cls, attributes)  # some may have been set since its definition
        endpoints = {}
        others = {}
        kinds: dict[bool, str] = {}  # under True an async endpoint, under False a sync one
        for name, value in attributes.items():
            if isinstance(value, EndpointProperty):
                endpoints[name] = EndpointSpec(
                    parameters_of(value._method),
                    value._explicit_response_port,
                    pickle_propagate(value._propagate),
                )
                if value._concurrent or _has_one_kind(value._method):
                    kinds[is_async(value._method)] = name
            elif not name.startswith("__"):
                others[name] = parameters_of(value) if type(value) is FunctionType else None
        if len(kinds) == 2:
            raise ValueError(
                f"{cls.__name__} mixes both async and sync endpoints ({kinds[True]} and "
                f"{kinds[False]}): make them all one kind"
            )
        cleanup = attributes.get("__cleanup__")
        if cleanup and kinds and _has_one_kind(cleanup) and is_async(cleanup) not in kinds:
            kind = "an async def" if True in kinds else "a plain def"
            raise ValueError(f"{cls.__name__}.__cleanup__ must be {kind}, like its endpoints")
        class_name = f"{cls.__module__}.{cls.__qualname__}"
        return Interface(class_name, False not in kinds, endpoints, others)
