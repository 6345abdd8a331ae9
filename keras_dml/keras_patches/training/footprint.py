"""Estimates the memory that a model's step needs, from a trace that does not run and changes nothing."""

import contextlib
import math
import random
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import torch
from keras import tree
from torch import Tensor

from keras_dml.compiler.graph import Graph
from keras_dml.compiler.record import tracing
from keras_dml.compiler.record.meter import Meter
from keras_dml.executors import fitting, tiered
from keras_dml.executors.tiers import COMMAND_LIST
from keras_dml.jit import replayed
from keras_dml.keras_patches.fast_paths import core
from keras_dml.runtime import native
from keras_dml.tensors import wrappers

_WASTE = 1.1  # Of an allocator that is asked for one tensor at a time.


def of_step(model: keras.Model, batch: object, training: bool, is_replayed: bool) -> float:
    """The bytes that a step needs beside the model's own state: its batch, its temporaries and its gradients."""
    moved = tree.map_structure(lambda x: wrappers.plain(core.convert_to_tensor(x)) if _is_array(x) else x, batch)
    inputs = [x for x in tree.flatten(moved) if native.is_dml(x)]
    meter = Meter(tiered.run_once)
    with _without_effect(model), torch.set_grad_enabled(training):
        try:
            meter.begin()
            given = [*map(meter.add_input, inputs)]
            outputs = tracing.traced(meter, lambda: [*map(meter.add_output, _results(model, moved, training))])
            is_whole = meter.is_pending
        finally:
            meter.abandon()
    batches = sum(x.nbytes for x in inputs)
    if is_replayed and is_whole and replayed.is_large(model.parameters(), inputs):
        graph = Graph([*given, *meter.draws, *meter.statuses.values()], meter.instructions, outputs)
        graph = COMMAND_LIST.lower(graph._replace(seldom_read=len(outputs) * training))
        return batches + fitting.least_room(graph)
    old_gradients = size_of(model.trainable_variables) * training  # Keras keeps them through the forward pass.
    return 2 * batches + _WASTE * meter.peak + meter.largest + old_gradients


def _is_array(x: object) -> bool:
    return isinstance(x, Tensor | np.ndarray)


def _results(model: keras.Model, batch: object, training: bool) -> list[Tensor]:
    """What is left of a step: its gradients, its loss or its predictions."""
    x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
    results = model(x, **({"training": training} if model._call_has_training_arg else {}))
    if y is not None and getattr(model, "_compile_loss", None):
        results = model._compute_loss(x=x, y=y, y_pred=results, sample_weight=weights, training=training)
    results = [each for each in tree.flatten(results) if native.is_dml(each)]
    if not (training and (losses := [each.sum() for each in results if each.requires_grad])):
        return results
    trainable = [each for each in model.parameters() if each.requires_grad]
    return [each for each in torch.autograd.grad(losses, trainable, allow_unused=True) if each is not None]


def batch_size(batch: object) -> int:
    return len(next(x for x in tree.flatten(batch) if x is not None))


def first_rows(batch: Any, rows: int) -> Any:
    """A copy of a batch's first rows on the host."""

    def cut(x: Any) -> Any:
        return x[:rows].detach().to("cpu", copy=True) if isinstance(x, Tensor) else x if x is None else x[:rows]

    return tree.map_structure(cut, batch)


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
