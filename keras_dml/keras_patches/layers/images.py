"""Augments images without leaving the device."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
from keras import config, layers
from torch import Tensor

from keras_dml.keras_patches import versions
from keras_dml.keras_patches.fast_paths import Seed, TensorLike, core, fast_path, overrides
from keras_dml.keras_patches.layers.generation import gathered
from keras_dml.ops import bounds
from keras_dml.runtime import native
from keras_dml.tensors import constants

_image: Any = versions.backend_module("image")
_NEIGHBOURS = {"nearest": _image._nearest_indices_and_weights, "bilinear": _image._linear_indices_and_weights}
_ONE_BY_ONE = "It warps one image at a time, at some 150 dispatches each."
_WIDEST = 192  # A blur of a greater radius has the sum of its integral.
Sources = Callable[[Tensor, Tensor, Tensor], Sequence[Tensor]]  # From row, column and channel to a row and a column.


@fast_path(layers.RandomCrop, "transform_images", why="It reads the corner back.")
def _cropped(layer: keras.Layer, images: TensorLike, transformation: Any, training: bool = True) -> Any:
    if not training or not isinstance(transformation, tuple) or not all(map(native.is_dml, (images, *transformation))):
        return NotImplemented
    if overrides(layer, layers.RandomCrop, "_random_crop"):
        return NotImplemented
    axes = (layer.height_axis, layer.width_axis)
    sizes = (layer.height, layer.width)
    if any(images.shape[axis] <= size for axis, size in zip(axes, sizes, strict=True)):
        return NotImplemented
    images = core.cast(images, layer.compute_dtype)
    for axis, size, start in zip(axes, sizes, transformation, strict=True):
        images = gathered(images, axis, start, size)
    return images


def _batch(images: Any, interpolation: str, fill_mode: str, fill_value: Any, data_format: str | None) -> Tensor | None:
    """The images with their channels last, or None for a call that is left to Keras."""
    images = core.convert_to_tensor(images)
    data_format = data_format or config.image_data_format()
    known = interpolation in _NEIGHBOURS and fill_mode in _image.AFFINE_TRANSFORM_FILL_MODES
    if not known or data_format not in ("channels_first", "channels_last") or not isinstance(fill_value, (int, float)):
        return None
    if images.dim() != 4 or not images.numel() or not images.is_floating_point():
        return None
    return images if data_format == "channels_last" else images.movedim(1, 3)


@fast_path("image", "affine_transform", why=_ONE_BY_ONE)
def affine_transform(
    images: TensorLike,
    transform: TensorLike,
    interpolation: str = "bilinear",
    fill_mode: str = "constant",
    fill_value: float = 0,
    data_format: str | None = None,
) -> Any:
    options = (interpolation, fill_mode, fill_value, data_format)
    transform = core.convert_to_tensor(transform)
    images = _batch(images, *options)
    if images is None or transform.shape != (len(images), 8) or transform.dtype is not torch.float32:
        return NotImplemented
    a0, a1, a2, b0, b1, b2, c0, c1 = transform.T[:, :, None, None, None]

    def sources(row: Tensor, column: Tensor, channel: Tensor) -> Sequence[Tensor]:
        """Where a pixel comes from. As in Keras on torch, the last two entries multiply the channel's number."""
        return row * b1 + column * b0 + channel * c0 + b2, row * a1 + column * a0 + channel * c1 + a2

    return _warped(images, sources, *options)


@fast_path("image", "perspective_transform", why=f"{_ONE_BY_ONE} It also solves its equations on the CPU.")
def perspective_transform(
    images: TensorLike,
    start_points: TensorLike,
    end_points: TensorLike,
    interpolation: str = "bilinear",
    fill_value: float = 0,
    data_format: str | None = None,
) -> Any:
    options = interpolation, "constant", fill_value, data_format
    start, end = (core.convert_to_tensor(each, "float32") for each in (start_points, end_points))
    images = _batch(images, *options)
    if images is None or images.dtype is not torch.float32 or not start.shape == end.shape == (len(images), 4, 2):
        return NotImplemented
    matrix = (_from_basis(start)[..., None] * _adjugate(_from_basis(end))[:, None]).sum(2)
    matrix = matrix / matrix[:, 2:, 2:]
    bounds.require(matrix.isfinite(), "corners of a perspective transform of which three lie on a line")
    a0, a1, a2, b0, b1, b2, c0, c1, _ = matrix.flatten(1).T[:, :, None, None, None]

    def sources(row: Tensor, column: Tensor, channel: Tensor) -> Sequence[Tensor]:
        depth = column * c0 + row * c1 + 1
        return (column * b0 + row * b1 + b2) / depth, (column * a0 + row * a1 + a2) / depth

    return _warped(images, sources, *options)


def _adjugate(m: Tensor) -> Tensor:
    """A 3 by 3 matrix's inverse, but for a factor."""
    after = m.roll(-1, 1)
    before = m.roll(1, 1)
    return (after.roll(-1, 2) * before.roll(1, 2) - after.roll(1, 2) * before.roll(-1, 2)).mT


def _from_basis(corners: Tensor) -> Tensor:
    """The projection that takes the three axes and (1, 1, 1) to four points."""
    points = torch.nn.functional.pad(corners, (0, 1), value=1).mT
    factors = (_adjugate(points[..., :3]) * points[:, None, :, 3]).sum(2)
    return points[..., :3] * (factors / factors[:, :1])[:, None]


@fast_path("image", "elastic_transform", why=f"{_ONE_BY_ONE} It also reads the width of its blur back.")
def elastic_transform(
    images: TensorLike,
    alpha: TensorLike = 20.0,
    sigma: TensorLike = 5.0,
    interpolation: str = "bilinear",
    fill_mode: str = "reflect",
    fill_value: float = 0.0,
    seed: Seed = None,
    data_format: str | None = None,
) -> Any:
    """Warp by blurred noise. Like Keras on torch, it ignores the seed, and draws from torch's generator."""
    options = interpolation, fill_mode, fill_value, data_format
    alpha, sigma = (core.convert_to_tensor(each, "float32") for each in (alpha, sigma))
    images = _batch(images, *options)
    if images is None or images.dtype is not torch.float32 or alpha.dim() or sigma.dim():
        return NotImplemented
    down, across = (_blur(size, sigma) for size in images.shape[1:3])
    noises = [torch.normal(0.0, 1.0, images.shape[:3], dtype=images.dtype, device=images.device) for _ in range(2)]
    right, below = ((down @ noise @ across * (alpha * sigma))[..., None] for noise in noises)
    return _warped(images, lambda row, column, _: (row + below, column + right), *options)


def _blur(size: int, sigma: Tensor) -> Tensor:
    """A Gaussian blur along an axis, as a matrix."""
    places = constants.iota(size, sigma.device)
    radius = (3 * sigma).floor()

    def weights(offsets: Tensor) -> Tensor:
        return torch.where(offsets.abs() <= radius, (-0.5 * (offsets / sigma).square()).exp(), 0.0)

    integral = sigma * math.sqrt(math.tau) * ((radius + 0.5) / (sigma * math.sqrt(2))).erf()
    total = weights(constants.iota(2 * _WIDEST + 1, sigma.device, -_WIDEST)).sum()
    return weights(places[:, None] - places) / torch.where(radius > _WIDEST, integral, total)


def _warped(
    images: Tensor, sources: Sources, interpolation: str, fill_mode: str, fill_value: float, data_format: str | None
) -> Tensor:
    _, height, width, channels = images.shape
    sample, row, column, channel = (
        constants.iota(size, images.device).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(images.shape)
    )
    axes = []
    steps = (width * channels, channels)
    for source, size, step in zip(sources(row, column, channel), (height, width), steps, strict=True):
        neighbours = [(index.int(), weight) for index, weight in _NEIGHBOURS[interpolation](source)]
        fixed = _image._INDEX_FIXERS[fill_mode]
        axes.append(
            [(fixed(index, size) * step, (index >= 0) & (index < size), weight) for index, weight in neighbours]
        )
    flat = images.reshape(-1)
    start = sample * (height * width * channels) + channel
    terms = []
    for (down, row_inside, row_weight), (across, column_inside, column_weight) in itertools.product(*axes):
        values = flat.index_select(0, (down + across + start).reshape(-1)).view(images.shape)
        if fill_mode == "constant":
            values = torch.where(row_inside & column_inside, values, fill_value)
        terms.append(row_weight * column_weight * values)
    warped = sum(terms[1:], terms[0]).to(images.dtype)
    return warped if (data_format or config.image_data_format()) == "channels_last" else warped.movedim(3, 1)
