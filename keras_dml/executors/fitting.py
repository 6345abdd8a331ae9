"""Decides how much of a step is recomputed, from the memory that is free when its temporaries get their places."""

import gc
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from keras_dml import engines
from keras_dml.compiler.graph import Graph
from keras_dml.compiler.passes.recipes import Recipes
from keras_dml.compiler.passes.recomputation import Recomputed, recompute
from keras_dml.executors.command_list import packing
from keras_dml.operands import Role
from keras_dml.runtime import errors, usage

_HEADROOM = 1 / 32  # Of the room. The coming batches have theirs besides.
_UNACCOUNTED = 1 / 6  # Of the budget, where the allocator does not say what it holds.
_AMPLE = 1.5  # With this many times its peak free, a step need not wait for dead tensors to be freed.
_NEXT_TRY = 0.93
# Unfused steps keep more than fused ones, and would set a run's peak. So a large one sheds what costs little.
_LARGE = 256 << 20
_LEAN = 0.75
_CHEAP = 0.06


class Room(NamedTuple):
    """The bytes that a step's temporaries can have."""

    bytes: float
    is_exact: bool  # If not, it is a guess from the budget, and more may work.


class Attempt(NamedTuple):
    """A form of a graph, which is worth a try if its temporaries take no more than `allowed` bytes."""

    graph: Graph
    allowed: float
    extra: float = 0  # The work that lack of memory has added, as a share of the step's.


def peak(graph: Graph) -> int:
    """The most bytes of temporaries that are alive at once."""
    last = graph.last_uses()
    first = {x.buffer: at for at, each in reversed(list(enumerate(graph.instructions))) for x in each.writes}
    return packing.peak([packing.Lifetime(x.bytes, at, last[x]) for x, at in first.items() if x.role is Role.TEMPORARY])


def room(device: torch.device, state: int) -> Room:
    """What is free now. `state` is the bytes of the tensors that are known to be there."""
    if (free := usage.free(device.index or 0)) is not None:
        return Room(free, True)
    budget = usage.measure(device.index or 0)["budget"]
    return Room(budget * (1 - _UNACCOUNTED) - state if budget else math.inf, False)


def room_for(graph: Graph, needed: int, reusable: Callable[[], int]) -> Room:
    """The room for a graph, which may take over `reusable` bytes. If that is scarce, dead tensors are freed first."""
    device = graph.device()
    state = sum(x.bytes for x in graph.last_uses() if x.tensor is not None)
    found = room(device, state)
    if found.is_exact and found.bytes + reusable() < _AMPLE * needed:
        gc.collect()
        engines.current().is_lost(device)  # It waits for the queue.
        found = room(device, state)
    return Room(found.bytes + reusable(), True) if found.is_exact else found


def comfortable(graph: Graph, room: float) -> float:
    """The part of some room that leaves enough for the next batches, and for the results of the last."""
    return room * (1 - _HEADROOM) - 2 * sum(x.buffer.bytes for x in (*graph.inputs, *graph.usual_outputs))


def attempts(
    graph: Graph, needed: int, room: Room, share: float, is_fused: bool, copies_inputs: bool
) -> Iterator[Attempt]:
    """The forms of a graph that may fit, best first. They aim at a `share` of the room. `needed` is its `peak`."""
    allowed = share * comfortable(graph, room.bytes)
    is_lean = not is_fused and needed > _LARGE
    if needed <= allowed and not is_lean:
        yield Attempt(graph, allowed)
    recipes = Recipes(graph, copies_inputs)
    if is_lean and _LEAN * needed <= allowed:
        lean = recompute(recipes, _LEAN * needed, _CHEAP) or Recomputed(graph, 0)
        yield Attempt(lean.graph, allowed, lean.extra * (needed > allowed))
    limit = min(allowed, _NEXT_TRY * needed)
    while found := recompute(recipes, limit):
        yield Attempt(found.graph, allowed, found.extra)
        limit *= _NEXT_TRY
    limit = max(limit, _NEXT_TRY**8 * room.bytes)
    while (limit := limit / _NEXT_TRY) < min(room.bytes / _NEXT_TRY, needed):  # It may just fit, with less headroom.
        if found := recompute(recipes, min(limit, room.bytes)):
            yield Attempt(found.graph, room.bytes, found.extra)
    yield Attempt(graph, room.bytes if room.is_exact else math.inf)


def does_not_fit(graph: Graph, needed: int) -> Exception:
    """The error for a graph of which no form has fitted. None of it has run."""
    return errors.out_of_memory(needed, graph.device(), "A step's temporaries")
