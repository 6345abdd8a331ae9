"""Feeds NumPy arrays to `fit` without the DataLoader's machinery, which takes as long as a small model's step."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.data_adapters.array_slicing import NumpySliceable
from torch.utils.data import DataLoader

from keras_dml.jit.signatures import mapped
from keras_dml.keras_patches.fast_paths import core, on_adapter
from keras_dml.patching import Function, patch
from keras_dml.runtime import native
from keras_dml.tensors import constants


@patch(ArrayDataAdapter, "get_torch_dataloader", why="The DataLoader takes as long as a small model's step.")
def _lean(original: Function, adapter: Any) -> Any:
    loader = original(adapter)
    if on_adapter() and type(loader) is DataLoader and _is_plain(getattr(loader.dataset, "array", loader)):
        loader.__class__ = _Loader
    return loader


def _is_plain(data: Any) -> bool:
    if type(data) in (tuple, list, dict):
        return all(map(_is_plain, data.values() if type(data) is dict else data))
    return data is None or (type(data) is NumpySliceable and data.array.dtype.kind in "biuf")


def _uploader(data: NumpySliceable | None) -> Callable[[np.ndarray], torch.Tensor | None]:
    """A function from rows to their batch on the adapter."""
    return (lambda rows: None) if data is None else _Uploader(data.array)


class _Uploader:
    """Uploads rows of an array. Keras converts the first batch, and so says which dtype the others get."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self._like: tuple[np.dtype, torch.device] | None = None

    def __call__(self, rows: np.ndarray) -> torch.Tensor:
        batch = self._array[rows]
        if self._like and batch.size > 1:
            return constants.send(torch.from_numpy(batch.astype(self._like[0], copy=False)), self._like[1])
        x = core.convert_to_tensor(batch)
        if type(x) is torch.Tensor and native.is_dml(x):
            self._like = np.dtype(str(x.dtype).removeprefix("torch.")), x.device
        return x


class _Loader(DataLoader):
    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        order = iter(self.batch_sampler or ())
        uploaders = mapped(_uploader, self.dataset.array)  # type: ignore[attr-defined]
        torch.empty((), dtype=torch.int64, device="cpu").random_()  # As torch's does, so a seed shuffles as on the CPU.
        return (mapped(operator.methodcaller("__call__", np.array(rows)), uploaders) for rows in order)
