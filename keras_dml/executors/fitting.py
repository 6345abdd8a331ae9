"""Decides how much of a step is recomputed, from the memory that is free when its temporaries get their places."""

import gc
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from keras_dml import engines
from keras_dml.compiler.graph import Graph
from keras_dml.compiler.passes.recipes import Recipes
from keras_dml.compiler.passes.recomputation import Recomputed, recompute
from keras_dml.executors.command_list import arena, packing
from keras_dml.operands import Role
from keras_dml.runtime import usage

_HEADROOM = 1 / 32  # Of the room. The coming batches have theirs besides.
_UNACCOUNTED = 1 / 6  # Of the budget, where the allocator does not say what it holds.
_AMPLE = 1.5  # With this many times its peak free, a step need not wait for dead tensors to be freed.
_WORTH_A_COLLECTION = 0.05  # What other tensors take, as a share of the peak.
_NEXT_TRY = 0.93  # Of the last limit.
_SMALL = 16 << 20  # For a lower peak, nobody asks the allocator.
_EAGER = 1.3  # What an eager step holds, for each byte of a planned one.
_DEEPEST = 0.04  # No recomputation leaves a smaller share of the peak.
_SAFETY = 1.06  # Another limit gives other gaps in the arena.
# An unfused step keeps more than a fused one, and the compiler's trials run beside it. That would set a run's peak,
# so a large one is cut to one of these shares, if that adds little work.
_LARGE = 1 << 30
_LEAN = 0.55, 0.75
_CHEAP = 0.08


class Room(NamedTuple):
    """The bytes that a step's temporaries can have."""

    bytes: float
    is_exact: bool  # If not, it is a guess from the budget, and more may work.


class Attempt(NamedTuple):
    """A form of a graph, which is worth a try if its temporaries take no more than `allowed` bytes."""

    graph: Graph
    allowed: float
    extra: float = 0  # The work that lack of memory has added, as a share of the step's.


def _lifetimes(graph: Graph) -> list[packing.Lifetime]:
    last = graph.last_uses()
    first = {x.buffer: at for at, each in reversed(list(enumerate(graph.instructions))) for x in each.writes}
    return [packing.Lifetime(x.bytes, at, last[x]) for x, at in first.items() if x.role is Role.TEMPORARY]


def peak(graph: Graph) -> int:
    """The most bytes of temporaries that are alive at once."""
    return packing.peak(_lifetimes(graph))


def _batches(graph: Graph) -> int:
    """The bytes of two calls' inputs and results."""
    return 2 * sum(x.buffer.bytes for x in (*graph.inputs, *graph.usual_outputs))


def room(device: torch.device, state: int) -> Room:
    """What is free now. `state` is the bytes of the tensors that are known to be there."""
    if (free := usage.free(device.index or 0)) is not None:
        return Room(free, True)
    budget = usage.measure(device.index or 0)["budget"]
    return Room(budget * (1 - _UNACCOUNTED) - state if budget else math.inf, False)


def fits_eagerly(device: torch.device, needed: float) -> bool:
    """Whether a step with such a `peak` has room to run without a plan, once the arena has given way."""
    if needed < _SMALL:
        return True
    found = room(device, 0)
    return _EAGER * needed < found.bytes + arena.size(device) * found.is_exact


def room_for(graph: Graph, needed: int) -> Room:
    """The room for a graph, which may take over the arena. If that is scarce, dead tensors are freed first."""
    device = graph.device()
    state = sum(x.bytes for x in graph.last_uses() if x.tensor is not None)
    found = room(device, state)
    if found.is_exact and found.bytes + arena.size(device) < _AMPLE * needed:
        others = (usage.measure(device.index or 0)["allocated"] or 0) - arena.size(device) - state
        if others > _WORTH_A_COLLECTION * needed:
            gc.collect()
        engines.current().is_lost(device)  # It waits for the queue.
        found = room(device, state)
    return Room(found.bytes + arena.size(device), True) if found.is_exact else found


def comfortable(graph: Graph, room: float) -> float:
    """The part of some room that leaves enough for the next batches, and for the results of the last."""
    return room * (1 - _HEADROOM) - _batches(graph)


def attempts(
    graph: Graph, needed: int, room: Room, share: float, is_fused: bool, copies_inputs: bool
) -> Iterator[Attempt]:
    """The forms of a graph that may fit, best first. They aim at a `share` of the room. `needed` is its `peak`."""
    allowed = share * comfortable(graph, room.bytes)
    leans = [each * needed for each in _LEAN if each * needed <= allowed and not is_fused and needed > _LARGE]
    if needed <= allowed and not leans:
        yield Attempt(graph, allowed)
    recipes = Recipes(graph, copies_inputs)
    if leans:
        lean = next(filter(None, (recompute(recipes, each, _CHEAP) for each in leans)), Recomputed(graph, 0))
        yield Attempt(lean.graph, allowed, lean.extra * (needed > allowed))
    tried = []
    limit = min(allowed, _NEXT_TRY * needed)
    while found := recompute(recipes, limit):
        tried.append(Attempt(found.graph, allowed, found.extra))
        yield tried[-1]
        limit *= _NEXT_TRY
    if not tried and room.bytes < needed and (found := recompute(recipes, _NEXT_TRY * room.bytes)):
        tried.append(Attempt(found.graph, allowed, found.extra))
    for each in (Attempt(graph, allowed), *tried):  # One may just fit, with less headroom.
        yield each._replace(allowed=room.bytes)
    if not room.is_exact:
        yield (tried[-1] if tried else Attempt(graph, 0))._replace(allowed=math.inf)


def least_room(graph: Graph) -> float:
    """About the least room in which a command list can run a graph."""
    recipes = Recipes(graph, copies_inputs=True)
    enough = float(peak(graph))
    too_little = _DEEPEST * enough
    smallest = graph
    while too_little < _NEXT_TRY * enough:
        limit = math.sqrt(too_little * enough)
        if found := recompute(recipes, limit):
            smallest = found.graph
            enough = limit
        else:
            too_little = limit
    return _SAFETY * sum(packing.pack(_lifetimes(smallest)).new_parts) + _batches(graph)
