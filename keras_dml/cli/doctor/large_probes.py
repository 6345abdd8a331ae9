"""Computations of the sizes in real models, for which a driver picks other kernels than for small ones."""

import functools
import timeit
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from keras_dml.cli.doctor import probes
from keras_dml.runtime import adapters

_SLOW = 10e9  # Arithmetic operations in a second, below which the full sizes would take minutes.
_REDUCTION = 32


def _products(x: Tensor) -> list[Tensor]:
    """Matmuls of odd sizes, with a long inner axis, and in attention's batches."""
    long = x.flatten()[: x.numel() // 8 * 8].view(8, -1)
    heads = x[:, :1024].reshape(-1, 16, 64).transpose(0, 1)
    return [x @ x[:1027].T, long[:4] @ long[4:].T, heads[:, :512] @ heads[:, -512:].mT]


def _convolutions(x: Tensor) -> list[Tensor]:
    """The layers of a ResNet and of a MobileNet."""
    weight = x.flatten()[: 64 * 64 * 9].view(64, 64, 3, 3) * 0.04
    scale = x[0, :, 0, 0]
    stem = F.conv2d(x.view(-1, 4, 224, 224)[:, :3], weight.reshape(-1, 3, 8, 8)[:64, :, :7, :7], stride=2, padding=3)
    plain = [stem, F.conv2d(x, weight, scale, padding=1), F.conv2d(x, weight[..., :1, :1], stride=2)]
    normalized = F.batch_norm(x, None, None, scale, scale, training=True)
    return [*plain, F.conv2d(x, weight[:, :1], padding=1, groups=64), normalized, F.max_pool2d(x, 3, 2, 1)]


def _reductions(x: Tensor) -> list[Tensor]:
    """Reductions of more elements than one dispatch of 65,535 groups of 256 threads covers."""
    y = x + 1
    return [y, y.sum(), y.sum(0), y.mean(1), x.detach().amax(0), x.argmax(1), y.flatten()[:100_003].cumsum(0)]


def _softmax(x: Tensor) -> list[Tensor]:
    """Softmax of rows as long as a language model's vocabulary."""
    labels = torch.arange(len(x), device=x.device) * 7919 % x.shape[1]
    return [x.softmax(1), F.cross_entropy(x * 4, labels, reduction="none"), x.topk(50).values]


def _embedding(x: Tensor) -> list[Tensor]:
    """An embedding in which, as in text, a few rows are looked up very often, so that their gradients collide."""
    tokens = torch.rand(len(x) // 4, generator=torch.Generator().manual_seed(0)) ** 8 * len(x)
    return [F.layer_norm(F.embedding(tokens.long().to(x.device), x), x.shape[1:])]


def _float16(x: Tensor) -> list[Tensor]:
    y = x.half().float() if x.is_cpu else x.half()  # The CPU's own float16 kernels are far too slow.
    rows = y.view(-1, 784)
    weight = y.flatten()[: 64 * 64 * 9].view(64, 64, 3, 3) * 0.04
    return [each.float() for each in (rows @ (rows[:512].T * 0.04), F.conv2d(y, weight, padding=1), y.mean((2, 3)))]


# Each with the shape of its input, whose first axis can be reduced.
PROBES: dict[str, tuple[probes.Probe, Sequence[int]]] = {
    "large products": (_products, (1531, 2053)),
    "large images": (_convolutions, (16, 64, 56, 56)),
    "large reductions": (_reductions, (4099, 4099)),
    "large softmax": (_softmax, (96, 50257)),
    "large embedding": (_embedding, (30522, 256)),
    "large float16": (_float16, (32, 64, 28, 28)),
}


class LargeProbes:
    """Runs the probes at full size, unless the adapter is too slow or too full for that."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._too_large: list[str] = []

    @functools.cached_property
    def _obstacle(self) -> str | None:
        if adapters.list_devices()[self._device.index].software:
            return "this is the software adapter"
        x = torch.ones(512, 512, device=self._device)
        speed = 2 * 512**3 / min(timeit.repeat(lambda: (x @ x).cpu(), number=1, repeat=4))
        return f"the adapter computes only {speed / 1e9:.1f} GFLOP/s" if speed < _SLOW else None

    def compare(self, name: str) -> None:
        probe, shape = PROBES[name]
        if not self._obstacle:
            try:
                return probes.compare(probe, self._device, shape)
            except torch.OutOfMemoryError:
                self._too_large.append(name)
        probes.compare(probe, self._device, (-(-shape[0] // _REDUCTION), *shape[1:]))

    def __str__(self) -> str:
        why = self._obstacle or (self._too_large and f"memory ran out for the {' and '.join(self._too_large)}")
        reduced = f", but scaled down up to {_REDUCTION} times, as {why}" if why else ""
        return f"large products, convolutions, reductions, softmax rows and embeddings match the CPU{reduced}"
