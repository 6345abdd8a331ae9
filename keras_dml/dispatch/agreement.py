"""Decides whether a result from the adapter is the CPU's, apart from rounding."""

from collections.abc import Sequence

import torch
from torch import Tensor


def difference(actual: Tensor, expected: Tensor, tolerance: float, nearby: Sequence[Tensor] = ()) -> str | None:
    """How two CPU tensors differ, or None if they agree. Integers must be equal.

    A float may be off by `tolerance` times the sum of its own size and the tensor's typical size. Where terms cancel,
    rounding is far larger than that, so `nearby` takes the CPU's results for slightly different inputs, and their
    typical distance from `expected` is allowed too.
    """
    if actual.shape != expected.shape or actual.dtype is not expected.dtype:
        return f"it gives {describe(actual)}, and the CPU {describe(expected)}"
    wrong = actual != expected
    if expected.is_floating_point() and wrong.any():
        limits = torch.finfo(expected.dtype)
        mine = actual.double()
        theirs = expected.double()
        slack = max((_typical(each.double() - theirs) for each in nearby), default=0.0)
        # GPUs flush subnormal numbers to zero, and a result at the edge of the range may round to infinity.
        mine, theirs = (x.clamp(limits.min, limits.max) for x in (mine, theirs))
        allowed = tolerance * (theirs.abs() + _typical(expected.double())) + slack + limits.tiny
        wrong &= ~((mine - theirs).abs() <= allowed) & ~(mine.isnan() & theirs.isnan())
    if not wrong.any():
        return None
    place = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{int(wrong.sum())} of {wrong.numel()} values differ; at {list(place)} it gives {actual[place].item():.7g}, "
        f"and the CPU {expected[place].item():.7g}"
    )


def _typical(x: Tensor) -> float:
    """The mean size, without the values that stand for infinity, such as those of an attention mask."""
    sizes = x.abs()
    sizes = sizes[(sizes < 1e8) & (sizes != torch.finfo(torch.float16).max)]
    return sizes.mean().item() if sizes.numel() else 0.0


def describe(x: Tensor) -> str:
    return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
