"""Datasets whose order differs from worker to worker. Each row is its own number, and a metric counts the visits."""

import itertools
import random

import keras
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

ROWS = 22
SIZE = 2  # So there are eleven batches.
order = np.arange(ROWS)


def batch(rows):
    column = np.float32(rows)[:, None]
    return column, column


class Rows(keras.utils.PyDataset):
    def __init__(self, **options):
        super().__init__(**options)
        self.order = np.arange(ROWS)

    def __len__(self):
        return ROWS // SIZE

    def __getitem__(self, index):
        return batch(self.order[index * SIZE :][:SIZE])


class ShuffledOnce(Rows):
    def __init__(self):
        super().__init__()
        self.order = np.random.default_rng().permutation(ROWS)


class ShuffledAfter(Rows):
    def on_epoch_end(self):
        random.shuffle(self.order)


class ShuffledBefore(Rows):
    def on_epoch_begin(self):
        self.order = torch.randperm(ROWS).numpy()


class ShuffledAtFirstBatch(Rows):
    def __getitem__(self, index):
        if index == 0:
            np.random.shuffle(self.order)
        return super().__getitem__(index)


class ShuffledAtLastBatch(Rows):
    def __getitem__(self, index):
        found = super().__getitem__(index)
        if index == len(self) - 1:
            np.random.shuffle(self.order)
        return found


class ShuffledGlobal(Rows):
    def __getitem__(self, index):
        return batch(order[index * SIZE :][:SIZE])

    def on_epoch_end(self):
        np.random.shuffle(order)


class Cursor(Rows):
    position = 0

    def __getitem__(self, index):
        self.position += 1
        return super().__getitem__(self.position % len(self))


class Endless(Rows):
    num_batches = None

    def __getitem__(self, index):
        return super().__getitem__(index % (ROWS // SIZE))


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*batch(np.random.permutation(ROWS)), strict=True)


def endless_generator():
    yield from itertools.cycle(ShuffledOnce())


class Visits(keras.Metric):
    def __init__(self):
        super().__init__(name="visits")
        self.counts = self.add_variable((ROWS,), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.counts.assign_add(keras.ops.sum(keras.ops.cast(y_true == keras.ops.arange(ROWS), "float32"), 0))

    def result(self):
        return self.counts + 0


def visits():
    """For each dataset and epoch, how often each row was seen."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mse", metrics=[Visits()])
    model.evaluate(*batch(order), verbose=0)
    random.seed()
    np.random.seed()
    torch.seed()

    def epochs(*data, **options):
        history = model.fit(*data, **{"epochs": 2, "shuffle": False, "verbose": 0, **options}).history
        return np.array(history["visits"])

    found = {kind.__name__: epochs(kind()) for kind in Rows.__subclasses__() if kind is not Endless}
    thirds = epochs(*batch(range(18)), batch_size=SIZE, steps_per_epoch=3, epochs=6)
    shuffled = batch(np.random.permutation(ROWS))
    whole = {"steps_per_epoch": ROWS // SIZE}
    return found | {
        "threads": epochs(ShuffledAfter(workers=2), shuffle=True),
        "arrays": epochs(*shuffled, batch_size=SIZE),
        "loader": epochs(DataLoader(TensorDataset(*map(torch.tensor, shuffled)), SIZE, shuffle=True)),
        "stream": epochs(DataLoader(Stream(), SIZE)),
        "endless generator": epochs(endless_generator(), **whole),
        "endless dataset": epochs(Endless(), **whole),
        "short epochs": thirds.reshape(2, 3, -1).sum(1)[:, :18],
        "evaluate": model.evaluate(ShuffledOnce(), verbose=0, return_dict=True)["visits"],
    }
