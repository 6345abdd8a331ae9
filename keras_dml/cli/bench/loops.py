"""The ways in which users run a model. Each goes through some batches, and waits for the device by reading a number."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Workload(NamedTuple):
    """A model and one epoch of data. Without targets, it only predicts."""

    model: Any
    x: Any
    y: Any
    batch: int

    def first(self, steps: int) -> "Workload":
        rows = steps * self.batch
        return self._replace(x=self.x[:rows], y=None if self.y is None else self.y[:rows])


PROMPT = 16  # The tokens with which `generate` starts.
Loop = Callable[[Workload], float]


def fit(work: Workload, shuffle: bool = True) -> float:
    history = work.model.fit(work.x, work.y, batch_size=work.batch, shuffle=shuffle, verbose=1)
    return float(history.history["loss"][0])


def fit_in_order(work: Workload) -> float:
    return fit(work, shuffle=False)


def predict(work: Workload) -> float:
    return float(work.model.predict(work.x, batch_size=work.batch, verbose=1).mean())


def call(work: Workload) -> float:
    """`model(x)` on one observation at a time, as in reinforcement learning."""
    from keras import ops

    return sum(float(ops.convert_to_numpy(work.model(row))[0, 0]) for row in work.x[:, None])


def generate(work: Workload) -> float:
    """KerasHub's `generate`, for one prompt. It adds a token for each row of the data."""
    import numpy as np

    tokens = np.zeros((1, PROMPT + len(work.x)), "int32")
    tokens[0, :PROMPT] = range(1, PROMPT + 1)
    inputs = {"token_ids": tokens, "padding_mask": tokens > 0}
    return float(work.model.generate(inputs, stop_token_ids=None)["token_ids"].mean())


def train_by_hand(work: Workload) -> float:
    """A custom training loop, as in Keras's guide for torch."""
    import torch

    model, x, y, batch = work
    for start in range(0, len(x), batch):
        loss = model.loss(y[start : start + batch], model(x[start : start + batch], training=True))
        model.zero_grad()
        loss.backward()
        with torch.no_grad():
            model.optimizer.apply([weight.value.grad for weight in model.trainable_weights], model.trainable_weights)
    return float(loss.item())
