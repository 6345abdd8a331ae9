"""Scales the losses that layers add, by `add_loss` or an activity regularizer, to stand for all the workers' rows.

Nothing in a number says whether it is a mean, a sum or independent of the batch. So before its first step such a layer
is called on its batch, and on that batch twice over. A loss that doubles is a sum: its degree is 1. One that
halves, as a mean that Keras divides by the batch's size, has degree -1. Any other is left as it is.
"""

import contextlib
import functools
import inspect
import sys
from typing import Any

import keras
from keras import tree
from torch import Tensor

from keras_dml.keras_patches import scopes
from keras_dml.keras_patches.distribution import probing, steps
from keras_dml.parallel import job
from keras_dml.patching import Function, patch

Term = tuple[str, int, int]  # The function and the line that call `add_loss`, and a place among its arguments.
_DEGREES = "_keras_dml_loss_degrees"  # An attribute of a layer: a frozenset of terms, each with a degree other than 0.
_MEASURED = "keras_dml_measured_losses"  # A setting while a layer is measured: the sums, by a layer's id and a term.


@patch(keras.Layer, "add_loss", why="A sum over one worker's rows must stand for the sum over all.")
def _add_loss(original: Function, layer: keras.Layer, loss: Any) -> None:
    found = scopes.get(_MEASURED)
    if found is None and not (steps.current() and vars(layer).get(_DEGREES)):
        return original(layer, loss)
    caller = sys._getframe(2)
    for at, x in enumerate(tree.flatten(loss)):
        term = caller.f_code.co_name, caller.f_lineno, at
        if found is not None:
            found[id(layer), term] = found.get((id(layer), term), 0.0) + float(x.float().sum())
        else:
            original(layer, _scaled(x, dict(vars(layer)[_DEGREES]).get(term, 0)))


def _scaled(x: Tensor, degree: int) -> Tensor:
    if not degree:
        return x
    return x * (steps.inverse_share if degree > 0 else steps.share)(x.device)


def _degree(ratio: float) -> int:
    return next((degree for degree in (1, -1) if abs(ratio / 2**degree - 1) < 0.05), 0)


@functools.lru_cache(256)
def _adds_losses(kind: type) -> bool:
    own = (base for base in kind.__mro__ if not base.__module__.startswith("keras."))
    members = (x for base in own for x in vars(base).values())
    return any("add_loss" in inspect.unwrap(x).__code__.co_names for x in members if _is_python(x))


def _is_python(member: object) -> bool:
    return inspect.isfunction(member) and inspect.isfunction(inspect.unwrap(member))


class Probe:
    """Measures the degrees of the losses of a model's new layers, as one step reaches them."""

    def __init__(self, model: keras.Model) -> None:
        new = (x for x in model._flatten_layers() if _DEGREES not in vars(x))
        self._layers = [x for x in new if x.activity_regularizer is not None or _adds_losses(x.__class__)]
        self._hooks = [x.register_forward_pre_hook(self._measure, with_kwargs=True) for x in self._layers]
        self._verdicts: dict[int, dict[Term, int]] = {}

    def _measure(self, layer: keras.Layer, args: tuple, kwargs: dict[str, Any]) -> None:
        if scopes.get(_MEASURED) is not None or id(layer) in self._verdicts or not steps.current():
            return
        verdicts = self._verdicts[id(layer)] = {}
        for mode in [{"training": True}, {"training": False}] if "training" in kwargs else [{}]:  # Dropout is noise.
            with contextlib.suppress(Exception):  # It may take batches of one size only.
                once = _losses(layer, (args, kwargs | mode))
                twice = _losses(layer, probing.doubled((args, kwargs | mode)))
                verdicts |= {term: _degree(twice[term] / x) for term, x in once.items() if x}
        vars(layer)[_DEGREES] = _agreed([verdicts])

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def agree(self) -> None:
        """Share the degrees after the step. A loss that was zero on a worker has told that one nothing."""
        if not self._layers:
            return
        found = job.gather("compare their added losses", [self._verdicts.get(id(x), {}) for x in self._layers])
        for layer, *verdicts in zip(self._layers, *found, strict=True):
            vars(layer)[_DEGREES] = _agreed(verdicts)


def _agreed(verdicts: list[dict[Term, int]]) -> frozenset[tuple[Term, int]]:
    claims = {(term, degree) for each in verdicts for term, degree in each.items() if degree}
    return frozenset((term, x) for term, x in claims if all(each.get(term, x) == x for each in verdicts))


def _losses(layer: keras.Layer, arguments: Any) -> dict[Term, float]:
    args, kwargs = arguments
    found: dict[tuple[int, Term], float] = {}
    with scopes.setting(_MEASURED, found), probing.leaving_no_trace(layer):
        layer(*args, **kwargs)
    return {term: x for (owner, term), x in found.items() if owner == id(layer)}
