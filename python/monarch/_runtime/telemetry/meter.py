"""This module keeps a process's metrics, behind the interface of an OpenTelemetry meter.

If the program has imported OpenTelemetry, each value also goes there.
"""

import enum
import math
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

#: An instrument has at most this many series. Further sets of attributes are counted together.
SERIES_MAX = 1000
_OVERFLOW = (("otel.metric.overflow", "true"),)

Attributes = Mapping[str, object] | None
_lock = threading.Lock()


class InstrumentKind(enum.Enum):
    """These are the kinds of synchronous instrument that OpenTelemetry has."""

    COUNTER = "counter"
    UP_DOWN_COUNTER = "up_down_counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"


_REPORTED_KINDS = {
    InstrumentKind.COUNTER: "sum",
    InstrumentKind.UP_DOWN_COUNTER: "sum",
    InstrumentKind.GAUGE: "gauge",
    InstrumentKind.HISTOGRAM: "histogram",
}


class Instrument:
    """An instrument sums up the values of one metric, in a series for each set of attributes."""

    def __init__(self, kind: InstrumentKind, name: str, unit: str, description: str) -> None:
        self._kind = kind
        self._name = name
        self._unit = unit
        self._description = description
        # A series is the count, the total, the least, the most and the last of its values.
        self._series: dict[tuple[tuple[str, str], ...], tuple[int, float, float, float, float]] = {}
        self._export: Callable[[float, Attributes], object] | None = None

    def add(self, amount: float, attributes: Attributes = None, context: object = None) -> None:
        value = float(amount)
        key = tuple(sorted((name, str(each)) for name, each in (attributes or {}).items()))
        with _lock:
            if key not in self._series and len(self._series) >= SERIES_MAX:
                key = _OVERFLOW
            count, total, least, most, _ = self._series.get(key) or (0, 0, value, value, 0)
            self._series[key] = count + 1, total + value, min(least, value), max(most, value), value
        if metrics := sys.modules.get("opentelemetry.metrics"):
            if self._export is None:
                self._export = self._make_export(metrics.get_meter("monarch"))
            self._export(amount, attributes)

    record = set = add

    def _make_export(self, meter: Any) -> Any:
        """Makes OpenTelemetry's instrument, and returns its method that takes a value."""
        arguments = self._name, self._unit, self._description
        match self._kind:
            case InstrumentKind.COUNTER:
                return meter.create_counter(*arguments).add
            case InstrumentKind.UP_DOWN_COUNTER:
                return meter.create_up_down_counter(*arguments).add
            case InstrumentKind.GAUGE:
                return meter.create_gauge(*arguments).set
            case InstrumentKind.HISTOGRAM:
                return meter.create_histogram(*arguments).record

    def readings(self) -> list[dict[str, Any]]:
        with _lock:
            series = list(self._series.items())
        return [
            {
                "kind": _REPORTED_KINDS[self._kind],
                "name": self._name,
                "unit": self._unit,
                "attributes": dict(key),
                "count": count,
                "value": _for_json(last if self._kind is InstrumentKind.GAUGE else total),
                "min": _for_json(least),
                "max": _for_json(most),
            }
            for key, (count, total, least, most, last) in series
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        """An instrument that a script makes and its actors use becomes each process's own."""
        return _instrument, (self._kind.value, self._name, self._unit, self._description)


def _for_json(number: float) -> float | str:
    """JSON has no NaN or infinity."""
    return number if math.isfinite(number) else str(number)


_instruments: dict[tuple[InstrumentKind, str], Instrument] = {}


def _instrument(kind: InstrumentKind | str, name: str, unit: str, description: str) -> Instrument:
    kind = InstrumentKind(kind)
    return _instruments.setdefault((kind, name), Instrument(kind, name, unit, description))


def _creator(kind: InstrumentKind) -> Callable[..., Instrument]:
    def create(
        _: object, name: str, unit: str = "", description: str = "", **advice: object
    ) -> Instrument:
        return _instrument(kind, str(name), unit, description)

    return create


class Meter:
    """A meter makes instruments. It gives the same one again for the same kind and name."""

    create_counter = _creator(InstrumentKind.COUNTER)
    create_up_down_counter = _creator(InstrumentKind.UP_DOWN_COUNTER)
    create_gauge = _creator(InstrumentKind.GAUGE)
    create_histogram = _creator(InstrumentKind.HISTOGRAM)

    def __getattr__(self, name: str) -> Any:
        """Leaves observable instruments to OpenTelemetry alone."""
        if not name.startswith("create_observable_"):
            raise AttributeError(f"a meter has no {name}")
        from importlib import import_module

        return getattr(import_module("opentelemetry.metrics").get_meter("monarch"), name)


_meter = Meter()


def get_meter() -> Meter:
    """Returns this process's meter, whose metrics the dashboard and its Prometheus page show."""
    return _meter


def readings() -> Iterable[dict[str, Any]]:
    return [each for instrument in list(_instruments.values()) for each in instrument.readings()]
