"""Pooling of float32 along one axis after another, for the windows that DirectML's own pooling gets wrong."""

from collections.abc import Iterator

import torch
from torch import Tensor

from keras_dml.ops.indexing import pick
from keras_dml.ops.reductions import largest_number
from keras_dml.ops.windows import Slide, along, folded, gathered
from keras_dml.runtime.errors import Unsupported
from keras_dml.tensors import constants


def _last_first(x: Tensor, slides: list[Slide]) -> list[tuple[int, Slide]]:
    return list(enumerate(slides, x.dim() - len(slides)))[::-1]


def _places_inside(slide: Slide) -> Tensor:
    """`Slide.places`, in which a tap in the padding repeats one that is not, and so changes no maximum."""
    places = slide.places()
    is_inside = (places >= 0) & (places < slide.length)
    if not is_inside.any(0).all():
        raise Unsupported("a window has nothing but padding")
    return torch.where(is_inside, places, places.masked_fill(~is_inside, 0).amax(0))


def _chosen(x: Tensor, axis: int, slide: Slide) -> Tensor:
    """The place along an axis that the CPU chooses for each window: that of its last NaN, or of its first maximum."""
    places = constants.table((slide, "inside"), x.device, lambda: _places_inside(slide))
    taps = gathered(x, axis, places)
    places = along(places, axis, taps)
    ranks = torch.where(taps == largest_number(taps, (axis,), keepdim=True), ~places, ~slide.length)
    best = largest_number(torch.where(taps.isnan(), places, ranks), (axis,), keepdim=False)
    return torch.maximum(best, ~best)


def _choices(x: Tensor, slides: list[Slide]) -> Iterator[tuple[int, Slide, Tensor, Tensor]]:
    """Each axis and its slide, with the places chosen along it and the maxima so far."""
    for axis, slide in _last_first(x, slides):
        chosen = _chosen(x, axis, slide)
        x = pick(x, axis, chosen)
        yield axis, slide, chosen, x


def maxima(x: Tensor, slides: list[Slide]) -> tuple[Tensor, Tensor]:
    """The windows' maxima, and their flat indices within the pooled axes."""
    indices = None
    step = 1
    for axis, slide, chosen, largest in _choices(x, slides):
        x = largest
        indices = chosen if indices is None else chosen * step + pick(indices, axis, chosen)
        step *= slide.length
    assert indices is not None
    return x, indices.long()


def routed(grad: Tensor, x: Tensor, slides: list[Slide]) -> Tensor:
    """The gradient of `maxima`."""
    choices = [(axis, slide, chosen.unsqueeze(axis)) for axis, slide, chosen, _ in _choices(x, slides)]
    for axis, slide, chosen in reversed(choices):
        places = constants.table((slide, "places"), x.device, slide.places)
        taps = torch.where(chosen == along(places, axis, chosen), grad.unsqueeze(axis), 0.0)
        grad = folded(taps, axis, slide)
    return grad


def sums(x: Tensor, slides: list[Slide]) -> Tensor:
    """The windows' sums. They have no dilation."""
    amounts = [amount for slide in reversed(slides) for amount in (slide.padding, slide.padding + slide.overhang)]
    if any(amounts):
        x = torch.constant_pad_nd(x, amounts)
    for axis, slide in _last_first(x, slides):
        x = x.unfold(axis, slide.size, slide.stride).sum(-1)
    return x


def _counts(slides: list[Slide], with_padding: bool) -> Tensor:
    counts = torch.ones((), dtype=torch.float32, device="cpu")
    for slide in slides:
        margin = slide.padding if with_padding else 0
        places = slide.places()
        counts = counts[..., None] * ((places >= -margin) & (places < slide.length + margin)).sum(0)
    return counts


def divisors(slides: list[Slide], with_padding: bool, divisor: int | None, device: torch.device) -> Tensor:
    """What each window's sum is divided by: the given divisor, or its number of taps. An overhang is never counted."""
    if divisor == 0 or (len(slides) == 3 and any(slide.length < slide.size for slide in slides)):
        raise Unsupported("the divisor is zero, or a volume is smaller than the window")
    if divisor is not None:
        return constants.scalar(divisor, torch.float32, device)
    return constants.table((*slides, with_padding), device, lambda: _counts(slides, with_padding))
