"""How actor classes are written, and what callers need to know of them."""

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
    ParamSpec,
    Protocol,
    TypeVar,
    overload,
)

from monarch._runtime.callbacks import is_async, layers, refuse_generator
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
    """The base of actor classes. Subclasses need not call `super().__init__()`."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _check_attributes(cls, _attributes_of(cls))

    @cached_property
    def logger(self) -> logging.Logger:
        logger = logging.getLogger(type(self).__name__)
        logger.setLevel(logging.DEBUG)
        return logger


@dataclass(eq=False)
class EndpointProperty(Generic[_P, _R]):
    """A method that other actors can call. On a mesh of the class, it is an `Endpoint`."""

    _method: Callable[..., Any]
    _explicit_response_port: bool = False
    _concurrent: bool = False
    _propagate: Any = None

    def __get__(self, instance: object, owner: type | None = None) -> "Endpoint[_P, _R]":
        return self  # type: ignore[return-value]


def _attributes_of(cls: type) -> dict[str, Any]:
    return {name: value for base in cls.__mro__[-2::-1] for name, value in vars(base).items()}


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
    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, _P], Coroutine[Any, Any, _R]], /
    ) -> EndpointProperty[_P, _R]: ...
    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, _P], _R], /
    ) -> EndpointProperty[_P, _R]: ...


class _PortDecorator(Protocol):
    def __call__(
        self, method: Callable[Concatenate[Any, "Port[_R]", _P], Awaitable[None] | None], /
    ) -> EndpointProperty[_P, _R]: ...


class _EndpointDecorator:
    """`@endpoint`, or `@endpoint(explicit_response_port=True)` to answer through a `Port`.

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

#: For each parameter: its name, its kind and whether it has a default.
Parameters = tuple[tuple[str, int, bool], ...]


def parameters_of(method: Callable[..., Any]) -> Parameters:
    found = inspect.signature(method).parameters.values()
    return tuple((p.name, int(p.kind), p.default is not p.empty) for p in found)


def _has_one_kind(method: object) -> bool:
    """An `async def` under a sync decorator suits both kinds of actor: that may run it, or not."""
    return inspect.iscoroutinefunction(method) or not is_async(method)


def pickled(propagate: object) -> bytes:
    """So that a handle can be unpickled without torch."""
    return b"" if propagate is None else dumps(propagate)


def check_arguments(
    what: str, parameters: Parameters, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """`args` include `self`."""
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


@dataclass(frozen=True)
class Interface:
    """A class as its callers see it. Handles carry this, so holders need not import the class."""

    class_name: str
    is_async: bool
    endpoints: dict[str, tuple[Parameters, bool, bytes]]  # whether it takes a port; its `propagate`
    others: dict[str, Parameters | None]  # None for what is not a plain method

    @staticmethod
    def of(cls: type) -> "Interface":
        """Raises ValueError for a class that mixes sync and async."""
        attributes = _attributes_of(cls)
        _check_attributes(cls, attributes)  # some may have been set since its definition
        endpoints, others = {}, {}
        kinds = {}
        for name, value in attributes.items():
            if isinstance(value, EndpointProperty):
                port, propagate = value._explicit_response_port, pickled(value._propagate)
                endpoints[name] = parameters_of(value._method), port, propagate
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
