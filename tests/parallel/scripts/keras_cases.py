"""Each case trains with batches of a given size. Run as a script, every worker saves what each gives at a size of 4."""

import contextlib
import os
import pickle
import socket
import warnings
from pathlib import Path

import keras
import numpy as np
import psutil
import torch
from keras import layers

import keras_dml
from keras_dml.keras_patches import versions
from keras_dml.parallel import buckets
from tests.parallel.scripts import orders, reductions, states

RANK = int(os.environ.get("RANK", 0))
rng = np.random.default_rng(0)
X = rng.standard_normal((51, 5), "float32")  # The last step has three rows for one worker, and none for the other.
Y = (X[:, :1] + X[:, 1:2] > 0).astype("float32")


def network(optimizer=None, *middle, **options):
    """The other workers start from other weights."""
    keras.utils.set_random_seed(RANK)
    hidden = [layers.Dense(9, "tanh"), *middle, layers.Dense(7, "tanh")]
    model = keras.Sequential([keras.Input((5,)), *hidden, layers.Dense(1, "sigmoid", dtype="float32")])
    optimizer = optimizer or keras.optimizers.SGD(0.3, momentum=0.5, global_clipnorm=0.2)
    model.compile(optimizer, "binary_crossentropy", metrics=["accuracy", keras.metrics.AUC(name="auc")], **options)
    return model


def fitted(model, *args, **kwargs):
    history = model.fit(*args, **{"epochs": 2, "verbose": 0, **kwargs}).history
    assert model.train_function.replays >= 4, keras_dml.report()
    return model.get_weights(), history


def arrays(size):
    model = network(steps_per_execution=8 // size if versions.has_own_data_parallel() else 1)
    results = fitted(model, X, Y, batch_size=size, validation_data=(X[:14], Y[:14]), class_weight={0: 1, 1: 2})
    return results, model.evaluate(X[:3], Y[:3], batch_size=size, verbose=0), model.predict(X, verbose=0)


class Batches(keras.utils.PyDataset):
    def __init__(self, size):
        super().__init__()
        self.size, self.asked = size, set()

    def __len__(self):
        return -(-len(X) // self.size)

    def __getitem__(self, index):
        self.asked.add(index)
        return X[index * self.size :][: self.size], Y[index * self.size :][: self.size]


def py_dataset(size):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*ran out of data")
        results = fitted(network(), data := Batches(size), shuffle=False, steps_per_epoch=len(data))
    assert data.asked == set(range(RANK, len(data), 8 // size))
    return results


def data_loader(size):
    rows = Batches(1)
    order = torch.Generator().manual_seed(RANK)
    loader = torch.utils.data.DataLoader(rows, size, shuffle=True, generator=order, collate_fn=concatenated)
    results = fitted(network(), loader, shuffle=False)
    assert len(rows.asked) > 2 * size  # Worker 1 too loads its own.
    return results


def concatenated(batches):
    return [torch.from_numpy(np.concatenate(parts)) for parts in zip(*batches, strict=True)]


def generator(size):
    return fitted(network(), (batch for batch in Batches(size)), epochs=1, shuffle=False)


def loss_scaling(size):
    """Only worker 1's second batch overflows, and both must skip that step."""
    weights = np.where(np.arange(len(Y)) == 13, 1e37, 1).astype("float32")
    model = network(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.3)))
    model.fit(X, Y, sample_weight=weights, batch_size=size, shuffle=False, verbose=0)
    return model.get_weights(), float(model.optimizer.dynamic_scale.numpy()) / 2**14


def on_batch(size):
    model = network()
    for start in range(0, 48, 8):
        rows = slice(start, start + 8) if size == 8 else slice(start + 5 * RANK, start + 5 + 3 * RANK)
        model.train_on_batch(X[rows], Y[rows])
    return model.get_weights()


def early_stopping(size):
    """Only the last worker asks for it."""
    model = network()

    def stop(batch, logs):
        model.stop_training = batch == 5 and 8 // size - 1 == RANK

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=stop)
    return fitted(model, X, Y, batch_size=size, shuffle=False, callbacks=[callback])


CASES = arrays, py_dataset, data_loader, generator, loss_scaling, on_batch, early_stopping
CASES += reductions.CASES + states.CASES


def bad_label():
    """In a replayed step, worker 1 alone has one. Gives the error, and whether the weights are as they were."""
    model = keras.Sequential([keras.Input((2,)), layers.Dense(3)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    for _ in range(5):
        model.train_on_batch(np.ones((2, 2)), np.int32([0, 1]))
    before, message = model.get_weights(), ""
    try:
        model.train_on_batch(np.ones((2, 2)), np.int32([0, 1 + 2 * RANK]))
    except IndexError as error:
        message = str(error)
    return message, all(map(np.array_equal, before, model.get_weights()))


def own_addresses():
    """Those of this process's sockets, asked of each handle, since Wine does not tell psutil whose a socket is."""
    for handle in range(3, 8192):
        with contextlib.suppress(OSError):
            found = socket.socket(fileno=handle)
            try:
                if found.family in (socket.AF_INET, socket.AF_INET6):
                    yield found.getsockname()[0]
            finally:
                found.detach()


def others():
    """What has no counterpart in one worker."""
    model = network(None, layers.BatchNormalization(), dropout := layers.Dropout(0.5, seed=1))
    files = [keras.callbacks.ModelCheckpoint(f"by{RANK}.keras"), keras.callbacks.CSVLogger(f"by{RANK}.csv")]
    alike = fitted(model, X, Y, batch_size=4, verbose=2, callbacks=files)
    assert os.path.exists("by0.keras")
    mask = keras.ops.convert_to_numpy(dropout(np.ones(64, "float32"), training=True))
    processes = psutil.Process(), psutil.Process().parent()
    listening = {x.laddr.ip for each in processes for x in each.net_connections("tcp")} | set(own_addresses())
    return {"alike": alike, "mask": mask, "device": str(model.weights[0].value.device), "addresses": listening}


if __name__ == "__main__":
    buckets._BUCKET = 60
    found = {case.__name__: case(4) for case in CASES} | others()
    found |= {"visits": orders.visits(), "without_logs": states.without_logs(), "bad_label": bad_label()}
    Path(f"results{RANK}").write_bytes(pickle.dumps(found))
    print(f"printed by {RANK}")
