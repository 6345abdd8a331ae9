"""Keras's random numbers on the adapter. They rest on integer products that wrap, and no CPU result equals them."""

import keras
import numpy as np
import torch

from keras_dml.dispatch.check_mode import MismatchError

_COUNT = 300_000  # More than the generator makes in one row.
_BINS = 64


def _draw(seed: int) -> list[np.ndarray]:
    state = keras.random.SeedGenerator(seed)
    random = keras.random
    draws = [random.uniform((_COUNT,), seed=state) for _ in range(2)] + [random.normal((_COUNT,), seed=state)]
    draws += [random.dropout(keras.ops.ones((count,)), 0.25, seed=state) for count in (_COUNT, _COUNT // 4)]
    return [each.cpu().numpy().astype("float64") for each in draws]


def examine(device: torch.device) -> str:
    with keras.device(str(device)):
        draws = _draw(1)
        again = _draw(1)
        others = _draw(2)
    if not all(map(np.array_equal, draws, again)):
        raise MismatchError("one seed gave different numbers the second time")
    uniform, following, normal, large_mask, small_mask = draws
    if not ((uniform >= 0) & (uniform < 1)).all():
        raise MismatchError(f"uniform numbers run from {uniform.min():g} to {uniform.max():g}")
    expected = _COUNT / _BINS
    centred = uniform - 0.5
    for name, values, mean, variance in (  # The mean and variance that each of the values should have.
        ("uniform numbers", uniform, 1 / 2, 1 / 12),
        ("histogram's squared errors", (np.histogram(uniform, _BINS, (0, 1))[0] - expected) ** 2 / expected, 1, 2),
        ("products of neighbours", centred[1:] * centred[:-1], 0, 1 / 144),
        ("products of two draws", centred * (following - 0.5), 0, 1 / 144),
        ("products of two seeds' draws", centred * (others[0] - 0.5), 0, 1 / 144),
        ("normal numbers", normal, 0, 1),
        ("squares of normal numbers", normal**2, 1, 2),
        ("factors of a large dropout", large_mask, 1, 1 / 3),
        ("factors of a small dropout", small_mask, 1, 1 / 3),
    ):
        if not abs(values.mean() - mean) < 6 * (variance / values.size) ** 0.5:
            raise MismatchError(f"the {name} average {values.mean():.4g}, and should average {mean:g}")
    return "uniform, normal and dropout draws have the right statistics, and a seed repeats them"
