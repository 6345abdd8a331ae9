"""Small computations that between them reach the DirectML kernels on which all the operators are built."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from keras_dml.dispatch import agreement
from keras_dml.dispatch.check_mode import MismatchError

Probe = Callable[[Tensor], Sequence[Tensor]]
_SHAPE = (4, 8, 12, 12)


def _arithmetic(x: Tensor) -> list[Tensor]:
    y = x[:1, :, :1]
    size = x.abs() + 0.5
    return [x + y, x - y, x * y, y / size, -x, x.sign(), size**y, x.clone().add_(y).mul_(y), x.floor(), x.ceil()]


def _functions(x: Tensor) -> list[Tensor]:
    size = x.abs() + 0.5
    curves = [x.exp(), x.sin(), x.cos(), x.tanh(), x.sigmoid(), x.erf(), size.log(), size.sqrt(), size.rsqrt()]
    return [*curves, (x * 0.2).tan(), x.round(), x.relu(), F.gelu(x), F.silu(x), F.elu(x), F.leaky_relu(x)]


def _angles(x: Tensor) -> list[Tensor]:
    """Sines and cosines of angles as large as those of position encodings."""
    angles = (x.detach() * 64).round() * 128 + torch.arange(x.shape[-1], device=x.device) * 0.25
    return [angles.sin(), angles.cos()]


def _comparisons(x: Tensor) -> list[Tensor]:
    y = x.flip(0)
    odd = x.detach().round() / x.detach().floor()
    logic = [(x > 0) & (y <= 0), (x < y) | (x >= 1), (x > 0) ^ (y > 0), ~(x == y), odd.isnan(), odd.isinf()]
    return [*logic, x.maximum(y), x.minimum(y), x.clamp(-1, 1), torch.where(x > 0, x, y), odd.amax(1), odd.relu()]


def _integers(x: Tensor) -> list[Tensor]:
    small = (x * 1024).int()
    large = (x * 1024).long() * 3_000_017
    narrow = [small * small + 7, small // 7, small % 7, small & 21, small | 21, ~small, small.to(torch.uint8).float()]
    whole = small.float() * 41 / 41
    return [*narrow, whole.int(), large + large, large > large.flip(0), large.sum(1), large.mT.contiguous()]


def _reductions(x: Tensor) -> list[Tensor]:
    totals = [x.sum(), x.sum((0, 2)), x.mean(-1), x.var(1), x.norm(dim=1), x.cumsum(2), (x.abs() + 0.5).prod(0)]
    return [*totals, x.amax(1), x.argmax(-1), *x.sort(-1), x.softmax(-1), x.log_softmax(1), (x > 2).any(1)]


def _indexing(x: Tensor) -> list[Tensor]:
    table = x.flatten(1)[:, :40].T
    index = torch.arange(200, device=x.device) * 7 % 40
    written = x.clone()
    written[1:, 2, ::2] = x[:3, 0, 1::2]
    moved = [written, torch.cat([x, x[:, 1:]], 1), F.pad(x, (1, 2)), x.permute(0, 2, 3, 1).contiguous()]
    return [*moved, F.embedding(index, table), table[index[:9]], F.cross_entropy(table.T, index[:4], reduction="none")]


def _products(x: Tensor) -> list[Tensor]:
    rows = x.reshape(72, 64)
    return [rows @ rows.T, F.linear(rows, rows[:10], rows[0, :10]), x @ x.mT]


def _convolutions(x: Tensor) -> list[Tensor]:
    weight = x.flatten()[:576].view(8, 8, 3, 3) * 0.125
    plain = [F.conv2d(x, weight, x[0, :, 0, 0], padding=1), F.conv2d(x, weight, stride=2)]
    return [*plain, F.conv2d(x, weight[:, :1], groups=8), F.conv_transpose2d(x, weight, stride=2)]


def _images(x: Tensor) -> list[Tensor]:
    scale = x[0, :, 0, 0]
    normalized = [F.batch_norm(x, None, None, scale, scale, training=True), F.layer_norm(x, [12])]
    return [*normalized, F.max_pool2d(x, 2), F.avg_pool2d(x, 3, 2, 1), F.interpolate(x, (17, 17), mode="bilinear")]


def _float16(x: Tensor) -> list[Tensor]:
    y = x.half()
    rows = y.reshape(72, 64)
    weight = y.flatten()[:576].view(8, 8, 3, 3) * 0.125
    return [y * y + y, y.relu(), rows @ rows.T, F.conv2d(y, weight, padding=1)]


PROBES: dict[str, Probe] = {
    probe.__name__.lstrip("_"): probe
    for probe in (
        *(_arithmetic, _functions, _angles, _comparisons, _integers, _reductions),
        *(_indexing, _products, _convolutions, _images, _float16),
    )
}


def _evaluate(probe: Probe, device: torch.device, shape: Sequence[int]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(shape, generator=generator).to(device).requires_grad_()
    results = list(probe(x))
    if roots := [y for y in results if y.requires_grad]:
        uneven = [torch.rand(y.shape, generator=generator).to(device, y.dtype) for y in roots]
        results += torch.autograd.grad(roots, x, uneven)
    return [y.detach().cpu() for y in results]


def compare(probe: Probe, device: torch.device, shape: Sequence[int] = _SHAPE) -> None:
    """Raise if a probe's results or its gradient differ from the CPU's."""
    pairs = zip(_evaluate(probe, device, shape), _evaluate(probe, torch.device("cpu"), shape), strict=True)
    for mine, theirs in pairs:
        expect(agreement.describe(theirs), mine, theirs, 2e-2 if probe.__name__.endswith("float16") else 2e-3)


def expect(name: str, actual: Any, expected: Any, tolerance: float, source: str = "the CPU") -> None:
    """Raise unless two arrays on the host agree."""
    if found := agreement.difference(torch.as_tensor(actual), torch.as_tensor(expected), tolerance):
        raise MismatchError(f"in the {name}, {found.replace('the CPU', source)}")
