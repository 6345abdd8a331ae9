"""Windows that slide over the last axes of a tensor, and `im2col` and `col2im`, which take them out and put them back.

torch's decompositions of those two are not used: they check an index for each tap, and `col2im` sorts them all.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from keras_dml import layout
from keras_dml.dispatch.registry import kernel
from keras_dml.ops.elementwise import in_float32
from keras_dml.ops.indexing import take
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten
from keras_dml.tensors import buffers, constants, memory

Ints = Sequence[int]


class Slide(NamedTuple):
    """How a window slides along one axis of the given length. A tap is one of the window's `size` elements."""

    length: int
    size: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool = False

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def room(self) -> int:
        """How far a window can move within the padded input."""
        return self.length + 2 * self.padding - self.span

    @property
    def is_ragged(self) -> bool:
        """Whether `ceil_mode` has a remainder to round up."""
        return self.ceil_mode and self.room % self.stride > 0

    @property
    def windows(self) -> int:
        """How many there are. With `ceil_mode` the last may overhang, but it may not start after the input."""
        if not self.ceil_mode:
            return self.room // self.stride + 1
        last = -(-self.room // self.stride)
        return last if last * self.stride >= self.length + self.padding else last + 1

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the padding."""
        return max((self.windows - 1) * self.stride - self.room, 0)

    def places(self) -> Tensor:
        """A CPU matrix of where in the input each tap of each window lies. Those in the padding are out of range."""
        taps = torch.arange(self.size, dtype=torch.int32, device="cpu") * self.dilation
        starts = torch.arange(self.windows, dtype=torch.int32, device="cpu") * self.stride - self.padding
        return taps[:, None] + starts


def slides(lengths: Ints, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool) -> list[Slide]:
    """A `Slide` for each axis, if the arguments are valid."""
    options = size, stride, padding, dilation
    if all(len(each) == len(lengths) for each in options) and min(*size, *stride, *dilation) > 0 <= min(padding):
        found = [Slide._make((*each, ceil_mode)) for each in zip(lengths, *options, strict=True)]
        if all(slide.windows > 0 < slide.length for slide in found):
            return found
    raise Unsupported("the window does not suit the input")


def along(table: Tensor, axis: int, x: Tensor) -> Tensor:
    """A matrix as a view that broadcasts against x, whose axes `axis` and `axis + 1` it stands for."""
    return table.view(*table.shape, *[1] * (x.dim() - axis - 2))


def gathered(x: Tensor, axis: int, table: Tensor) -> Tensor:
    """x, with one axis replaced by the two of a matrix of places along it."""
    return take(x, axis, table.view(-1)).unflatten(axis, table.shape)


def _sources(slide: Slide) -> Tensor:
    """A column for each place of the input, with the flat numbers of the taps that lie on it, and then -1s."""
    taps = torch.arange(slide.size, device="cpu")[:, None]
    starts = torch.arange(slide.length, device="cpu") + slide.padding - taps * slide.dilation
    windows = starts // slide.stride
    exists = (starts % slide.stride == 0) & (windows >= 0) & (windows < slide.windows)
    numbers = torch.where(exists, taps * slide.windows + windows, -1)
    return numbers.topk(max(int(exists.sum(0).max()), 1), 0).values.int().contiguous()


def folded(x: Tensor, axis: int, slide: Slide) -> Tensor:
    """The sum of the taps that lie on each place of the input. `axis` counts x's taps, and the next its windows."""
    sources = constants.table((slide, "sources"), x.device, lambda: _sources(slide).clamp(min=0))
    exists = constants.table((slide, "exists"), x.device, lambda: _sources(slide) >= 0)
    terms = gathered(x.flatten(axis, axis + 1), axis, sources)
    return torch.where(along(exists, axis, terms), terms, 0.0).sum(axis)


@kernel(aten.im2col.default, note="One padding and one strided copy.")
@in_float32
def im2col(x: Tensor, size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Tensor:
    if x.dim() not in (3, 4):
        raise Unsupported("the input is no image")
    down, across = slides(x.shape[-2:], size, stride, padding, dilation, ceil_mode=False)
    if any(padding):
        x = torch.constant_pad_nd(x, [across.padding, across.padding, down.padding, down.padding])
    *outer, row, column = x.stride()
    sizes = [*x.shape[:-2], down.size, across.size, down.windows, across.windows]
    strides = [*outer, row * down.dilation, column * across.dilation, row * down.stride, column * across.stride]
    shape = *x.shape[:-3], x.shape[-3] * math.prod(size), down.windows * across.windows
    return buffers.restride(memory.read(x, sizes, strides, 0, False), shape, layout.packed(shape))


@kernel(aten.col2im.default, note="A gather and a sum for each axis.")
@in_float32
def col2im(x: Tensor, lengths: Ints, size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Tensor:
    if x.dim() not in (2, 3) or len(lengths) != 2:
        raise Unsupported("the input is no matrix, or the result is no image")
    down, across = slides(lengths, size, stride, padding, dilation, ceil_mode=False)
    if x.shape[-2] % math.prod(size) or x.shape[-1] != down.windows * across.windows:
        raise Unsupported("the window does not suit the input")
    taps = x.reshape(-1, down.size, across.size, down.windows, across.windows).transpose(2, 3)
    return folded(folded(taps, 3, across), 1, down).view(*x.shape[:-2], -1, *lengths)
