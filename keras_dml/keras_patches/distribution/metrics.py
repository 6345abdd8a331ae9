"""Adds up the workers' metrics after each step, so that any way of reading them, and the logs, are global."""

import weakref
from collections.abc import Hashable
from typing import Any

import keras
import numpy as np
import torch

from keras_dml import torch_compat, weak
from keras_dml.keras_patches.fast_paths import core
from keras_dml.parallel import job


class _Unlisted:
    """The means that a model's steps update, though its `metrics` lack them. A replay would not show them again."""

    def __init__(self) -> None:
        self.metrics: dict[Hashable, weakref.ref[keras.Metric]] = {}  # The keys are the same on every worker.
        self.before: dict[int, np.ndarray] = {}  # What the variables of those that are new in this step held.
        self.count = 0

    def living(self) -> dict[Hashable, keras.Metric]:
        found = {key: metric for key, reference in self.metrics.items() if (metric := reference()) is not None}
        self.metrics = {key: self.metrics[key] for key in found}
        return found


_unlisted: weak.KeyDictionary[keras.Model, _Unlisted] = weak.KeyDictionary()


def note_update(model: keras.Model, metric: keras.Metric) -> None:
    """Note a mean that a step is about to update, if the model does not list it."""
    if model not in _unlisted or any(x is metric.total for x in model.metrics_variables):
        return
    unlisted = _unlisted[model]
    if not any(each is metric for each in unlisted.living().values()):
        unlisted.count += 1
        unlisted.metrics[unlisted.count, metric.name] = weakref.ref(metric)
        unlisted.before |= {id(x): _read(x) for x in metric.variables}


def _read(x: object) -> np.ndarray:
    return np.array(core.convert_to_numpy(x), np.float64)


def _is_number(x: object) -> bool:
    return isinstance(x, float | int | np.number | torch.Tensor | keras.Variable)


class Totals:
    """A model's metrics through one `fit` or `evaluate`."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._unlisted = _unlisted.setdefault(model, _Unlisted())
        self._before: dict[int, np.ndarray] = {}
        self._known: dict[int, tuple[Any, int, Any]] = {}
        self._names: set[str] | None = None  # Of the model's own results.

    def _metrics(self) -> dict[Hashable, keras.Metric]:
        return {**dict(enumerate(self._model.metrics)), **self._unlisted.living()}

    def _variables(self) -> dict[Hashable, keras.Variable]:
        unlisted = self._unlisted.living().items()
        others = {(key, at): x for key, metric in unlisted for at, x in enumerate(metric.variables)}
        return dict([*enumerate(self._model.metrics_variables), *others.items()])

    def begin_step(self) -> None:
        """Note the variables' values. Only those written since the last step, as by a reset, are read back."""
        self._before = {}
        self._unlisted.before = {}
        for x in self._variables().values():
            tensor, version, value = self._known.get(id(x), (None, 0, 0))
            is_known = tensor is x.value and version == torch_compat.version_of(x.value)
            self._before[id(x)] = value if is_known else _read(x)

    def end_step(self, shares: list[float], logs: Any) -> Any:
        """The global logs. One that is a metric's result stays that, and any other number is averaged."""
        is_custom = isinstance(logs, dict) and set(logs) != self._names
        numbers = {name: _read(x) for name, x in logs.items() if _is_number(x)} if is_custom else {}
        own_results = {key: _read(x) for key, x in self._results().items()} if numbers else {}
        sources = {name: [key for key, y in own_results.items() if np.array_equal(x, y)] for name, x in numbers.items()}
        scalars = {name: float(x) for name, x in numbers.items() if not x.ndim}
        variables = self._variables()
        before = {key: (self._before | self._unlisted.before).get(id(x), 0.0) for key, x in variables.items()}
        gains = {key: _gain(_read(x), before[key]) for key, x in variables.items()}
        purpose = f"add up {sum(isinstance(key, int) for key in variables)} variables of metrics"
        messages = job.gather(purpose, (gains, scalars, sources))
        weights = [share for share in shares if share]
        all_gains, all_scalars, all_sources = zip(*(x for x, y in zip(messages, shares, strict=True) if y), strict=True)
        self._known = {}
        for key, x in variables.items():
            if parts := [each[key] for each in all_gains if key in each]:
                total = before[key] + (np.mean(parts, 0) if x.aggregation == "mean" else np.sum(parts, 0))
                x.assign(total := np.asarray(total).astype(x.dtype))
                self._known[id(x)] = x.value, torch_compat.version_of(x.value), total.astype(np.float64)
        listed = self._model.get_metrics_result()
        self._names = set(listed)
        if not isinstance(logs, dict) or set(logs) == self._names:
            return listed if isinstance(logs, dict) else logs
        merged = dict(logs)
        results = self._results()
        for name in numbers:
            if keys := [key for key in results if all(key in each.get(name, ()) for each in all_sources)]:
                merged[name] = results[keys[0]]
            elif all(name in each for each in all_scalars):
                merged[name] = float(np.average([each[name] for each in all_scalars], weights=weights))
        return merged

    def _results(self) -> dict[Hashable, Any]:
        results = {key: keras.tree.flatten(metric.result()) for key, metric in self._metrics().items()}
        return {(key, at): x for key, each in results.items() for at, x in enumerate(each) if _is_number(x)}


def _gain(new: np.ndarray, old: Any) -> np.ndarray:
    return np.subtract(new, old, out=np.zeros_like(new), where=new != old)  # An infinity stays.
