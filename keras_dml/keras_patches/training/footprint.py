"""Estimates the memory that a model's step needs, from forward passes over a few rows that leave no trace."""

import contextlib
import math
import random
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import torch
from keras import tree
from torch import Tensor

from keras_dml.compiler.record import tracing
from keras_dml.compiler.record.meter import Meter
from keras_dml.keras_patches.fast_paths import core

ROWS = (1, 2, 4)  # One row needs no copies between layouts, so it counts only if four do not fit.


class Pass(NamedTuple):
    """The memory of a forward pass, in bytes."""

    peak: float  # The most that its tensors hold at once.
    largest: float

    def need(self, training: bool) -> float:
        """What a step needs, with the backward pass's temporaries and what the allocator wastes."""
        return 1.1 * self.peak + (3 if training else 2) * self.largest


class Growth(NamedTuple):
    """A forward pass, by the size of its batch."""

    base: Pass
    per_row: Pass

    def at(self, rows: int) -> Pass:
        return Pass(*(fixed + rows * each for fixed, each in zip(self.base, self.per_row, strict=True)))


def growth(model: keras.Model, sample: object, training: bool) -> Growth | None:
    """Measure a forward pass on a batch's first rows, given on the host. It is None if not even one row can run."""
    measured = [(0, Pass(0, 0))]
    with contextlib.suppress(torch.OutOfMemoryError):
        for rows in (rows for rows in ROWS if rows <= batch_size(sample)):
            measured.append((rows, _forward(model, first_rows(sample, rows), training)))
    if len(measured) == 1:
        return None
    (few, small), (many, large) = measured[-2:]
    per_row = Pass(*(max(b - a, 0) / (many - few) for a, b in zip(small, large, strict=True)))
    return Growth(Pass(*(max(all_ - many * each, 0) for all_, each in zip(large, per_row, strict=True))), per_row)


def batch_size(batch: object) -> int:
    return len(next(x for x in tree.flatten(batch) if x is not None))


def first_rows(batch: Any, rows: int) -> Any:
    """A copy of a batch's first rows on the host."""

    def cut(x: Any) -> Any:
        return x[:rows].detach().to("cpu", copy=True) if isinstance(x, Tensor) else x if x is None else x[:rows]

    return tree.map_structure(cut, batch)


def _forward(model: keras.Model, batch: object, training: bool) -> Pass:
    meter = Meter()
    options = {"training": training} if model._call_has_training_arg else {}

    def run() -> None:
        moved = tree.map_structure(lambda x: core.convert_to_tensor(x) if isinstance(x, Tensor) else x, batch)
        x, y, weights = keras.utils.unpack_x_y_sample_weight(moved)
        predicted = model(x, **options)
        if y is not None and getattr(model, "_compile_loss", None):
            model._compute_loss(x=x, y=y, y_pred=predicted, sample_weight=weights, training=training)

    with _without_effect(model), torch.set_grad_enabled(training):
        tracing.traced(meter, run)
    return Pass(meter.peak, meter.largest)


@contextlib.contextmanager
def _without_effect(model: keras.Model) -> Iterator[None]:
    """A block after which variables, torch's buffers and the host's generators are as they were."""
    buffers = [(x, x.detach().clone()) for x in model.buffers()]
    states = (random.getstate(), np.random.get_state())
    try:
        with keras.StatelessScope(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        for buffer, before in buffers:
            buffer.detach().copy_(before)


def size_of(variables: Iterable[keras.Variable]) -> int:
    return sum(math.prod(x.shape) * core.to_torch_dtype(x.dtype).itemsize for x in variables)


def optimizer_state(model: keras.Model) -> int:
    """The bytes of the optimizer's variables, even if it has not been built."""
    optimizer = model.optimizer
    if not optimizer.built:
        config = optimizer.get_config()
        with keras.device("meta"):
            optimizer = type(optimizer).from_config(config)
            optimizer.build(model.trainable_variables)
    return size_of(optimizer.variables)
