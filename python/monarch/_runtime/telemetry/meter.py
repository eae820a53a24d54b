"""Metrics, with the interface of an OpenTelemetry meter, to which they also go if there is one."""

import math
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

#: Of one instrument. Further combinations of attributes are counted together.
SERIES_MAX = 1000
_OVERFLOW = (("otel.metric.overflow", "true"),)
_KINDS = {"counter": "sum", "up_down_counter": "sum", "gauge": "gauge", "histogram": "histogram"}

Attributes = Mapping[str, object] | None
_lock = threading.Lock()


class Instrument:
    def __init__(self, maker: str, name: str, unit: str, description: str) -> None:
        self._arguments = maker, name, unit, description
        self._series: dict[tuple[tuple[str, str], ...], list[float]] = {}
        self._exported: Any = None

    def add(self, amount: float, attributes: Attributes = None, context: object = None) -> None:
        given, amount = amount, float(amount)
        key = tuple(sorted((name, str(value)) for name, value in (attributes or {}).items()))
        with _lock:
            key = key if key in self._series or len(self._series) < SERIES_MAX else _OVERFLOW
            count, total, least, most, _ = self._series.get(key) or (0, 0, amount, amount, 0)
            self._series[key] = [
                count + 1,
                total + amount,
                min(least, amount),
                max(most, amount),
                amount,
            ]
        if metrics := sys.modules.get("opentelemetry.metrics"):
            self._export(metrics, given, attributes)

    record = set = add

    def _export(self, metrics: Any, amount: float, attributes: Attributes) -> None:
        maker, *arguments = self._arguments
        if self._exported is None:
            self._exported = getattr(metrics.get_meter("monarch"), f"create_{maker}")(*arguments)
        verb = {"gauge": "set", "histogram": "record"}.get(maker, "add")
        getattr(self._exported, verb)(amount, attributes)

    def readings(self) -> list[dict[str, Any]]:
        maker, name, unit, _ = self._arguments
        with _lock:
            series = list(self._series.items())
        found = []
        for key, (count, total, least, most, last) in series:
            values = {"value": last if maker == "gauge" else total, "min": least, "max": most}
            own = {"kind": _KINDS[maker], "name": name, "unit": unit, "attributes": dict(key)}
            # JSON has no NaN or infinity.
            texts = {name: str(value) for name, value in values.items() if not math.isfinite(value)}
            found.append(own | {"count": count} | values | texts)
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        """One that a script makes at its top, and its actors use, is each process's own."""
        return _instrument, self._arguments


_instruments: dict[tuple[str, str], Instrument] = {}


def _instrument(maker: str, name: str, unit: str = "", description: str = "") -> Instrument:
    return _instruments.setdefault((maker, name), Instrument(maker, name, unit, description))


def _creator(maker: str) -> Callable[..., Instrument]:
    def create(
        _: object, name: str, unit: str = "", description: str = "", **advice: object
    ) -> Instrument:
        return _instrument(maker, str(name), unit, description)

    return create


class Meter:
    create_counter = _creator("counter")
    create_up_down_counter = _creator("up_down_counter")
    create_gauge = _creator("gauge")
    create_histogram = _creator("histogram")

    def __getattr__(self, name: str) -> Any:
        """Observable instruments are OpenTelemetry's alone."""
        if not name.startswith("create_observable_"):
            raise AttributeError(f"a meter has no {name}")
        from importlib import import_module

        return getattr(import_module("opentelemetry.metrics").get_meter("monarch"), name)


_meter = Meter()


def get_meter() -> Meter:
    """This process's. The dashboard's queries and its Prometheus page show what it measures."""
    return _meter


def readings() -> Iterable[dict[str, Any]]:
    return [each for instrument in list(_instruments.values()) for each in instrument.readings()]
