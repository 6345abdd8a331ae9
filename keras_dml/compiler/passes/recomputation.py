"""Recomputation: fits a graph into less memory, by dropping results and making them again when they are needed.

It repeats instructions as they are, so it needs no new shader and changes no bit. The graph is run on paper. Whenever
memory is full, the result goes that is cheapest to make again, for its bytes and for the time until its next use.
"""

import bisect
import collections
import math
from collections.abc import Iterable
from typing import NamedTuple

from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.compiler.passes.recipes import Recipe, Recipes
from keras_dml.operands import Buffer, Role

_MOST_EXTRA = 0.5  # The share by which a step's work may grow. Beyond that it soars, for little more memory.
_KEPT = 1 / 2048  # A result under this share of the limit is never dropped.
_LONGEST_CHAIN = 200  # In recipes.
_SHARED = 0.4  # The weight of the work that a result shares with others that have been dropped.


class Recomputed(NamedTuple):
    """A graph with some instructions repeated."""

    graph: Graph
    extra: float  # The work that this adds, as a share of the step's. It is an estimate.


def recompute(recipes: Recipes, limit: float, most_extra: float = _MOST_EXTRA) -> Recomputed | None:
    """The graph with about `limit` bytes of temporaries at most, or None if that takes more than `most_extra`."""
    run = _PaperRun(recipes, limit)
    for at in range(len(recipes.graph.instructions)):
        if not run.step(at) or run.extra > most_extra * recipes.work:
            return None
    return Recomputed(recipes.graph._replace(instructions=run.instructions), run.extra / recipes.work)


class _Need(NamedTuple):
    """When a result is next needed: by the graph itself, or to make dropped ones."""

    first: float
    last: float
    dependents: float = 0  # The work of the longest chain of those.


class _Chain(NamedTuple):
    """What it takes to make a result again, from those that are in memory."""

    own: float  # Work that is done for it alone.
    shared: float  # Work that is due anyway.
    expires: float


class _PaperRun:
    """One run of a graph within a limit, which only writes down the instructions."""

    def __init__(self, recipes: Recipes, limit: float) -> None:
        self.instructions: list[Instruction] = []
        self.extra = 0.0
        self._recipes = recipes
        self._limit = limit
        self._large = {x for x in recipes.uses if x.bytes > _KEPT * limit}
        self._at = 0
        self._bytes = 0.0
        self._names: dict[Buffer, Buffer] = {}  # Where each result is that has been made again.
        self._held: dict[Buffer, None] = {}  # The large ones in memory. A dead one stays until its room is needed.
        self._dropped: dict[Buffer, None] = {}  # Those that are not, and that the graph has yet to use.
        self._pinned: collections.Counter[Buffer] = collections.Counter()

    def step(self, at: int) -> bool:
        """Run an instruction, after those that bring its operands back. Gives false if there is no room."""
        self._at = at
        each = self._recipes.graph.instructions[at]
        used = [x for x in each.buffers if x.role is Role.TEMPORARY]
        missing = self._missing(x for x in used if x in self._dropped)
        self._pinned = collections.Counter([*used, *(x for recipe in missing for x in recipe.sources)])
        new = [x for x in used if self._recipes.uses[x][0] == at]
        if not (all(map(self._repeat, missing)) and self._make_room(new)):
            return False
        self._hold(new)
        self.instructions.append(each.renamed(self._names))
        self._bytes -= sum(x.bytes for x in used if x not in self._large and self._recipes.uses[x][-1] == at)
        return True

    def _is_gone(self, x: Buffer) -> bool:
        return x in self._large and x not in self._held

    def _next_use(self, x: Buffer) -> int | None:
        uses = self._recipes.uses[x]
        return uses[bisect.bisect_left(uses, self._at)] if uses[-1] >= self._at else None

    def _hold(self, buffers: Iterable[Buffer]) -> None:
        for x in buffers:
            self._bytes += x.bytes
            self._dropped.pop(x, None)
            if x in self._large:
                self._held[x] = None

    def _missing(self, wanted: Iterable[Buffer]) -> list[Recipe]:
        """The recipes that bring some results back, in an order in which they can run."""
        found: dict[Recipe, None] = {}
        stack = list(wanted)
        while stack:
            if (recipe := self._recipes.of[stack.pop()]) not in found:
                found[recipe] = None
                stack += filter(self._is_gone, recipe.sources)
        return sorted(found, key=lambda x: x.end)

    def _repeat(self, recipe: Recipe) -> bool:
        assert recipe.expires >= self._at
        self._pinned.update(recipe.results)
        if not self._make_room(recipe.results):
            return False
        self._pinned.subtract([*recipe.results, *recipe.sources])
        fresh = {x: x.temporary() for x in recipe.results}
        names = collections.ChainMap(fresh, self._names)
        self.instructions += [self._recipes.graph.instructions[at].renamed(names) for at in recipe.places]
        self.extra += recipe.work
        gone = [*filter(self._is_gone, recipe.results)]
        self._names.update((x, fresh[x]) for x in gone)
        self._hold(gone)
        return True

    def _make_room(self, buffers: Iterable[Buffer]) -> bool:
        size = sum(x.bytes for x in buffers)
        while self._bytes + size > self._limit:
            needs = self._needs()
            free = [x for x in self._held if not self._pinned[x]]
            if not (going := [x for x in free if x not in needs] or self._cheapest(free, needs)):
                return False
            for x in going:
                del self._held[x]
                self._bytes -= x.bytes
                if self._next_use(x) is not None:
                    self._dropped[x] = None
        return True

    def _needs(self) -> dict[Buffer, _Need]:
        needs = {x: _Need(at, at) for x in (*self._held, *self._dropped) if (at := self._next_use(x)) is not None}
        for recipe in reversed(self._missing(self._dropped)):
            own = _joined(needs[x] for x in recipe.results if x in needs and self._is_gone(x))
            passed_on = own._replace(dependents=own.dependents + recipe.work)
            for x in recipe.sources:
                needs[x] = _joined([needs[x], passed_on]) if x in needs else passed_on
        return needs

    def _cheapest(self, candidates: list[Buffer], needs: dict[Buffer, _Need]) -> list[Buffer]:
        """The one that is best dropped, if any can be."""
        chains: dict[Recipe, _Chain] = {}

        def chain(recipe: Recipe, depth: int) -> _Chain:
            if recipe in chains or depth > _LONGEST_CHAIN:
                return chains.get(recipe, _Chain(0, 0, -1))
            own, shared, expires = recipe.work, 0.0, recipe.expires
            for x in filter(self._is_gone, recipe.sources if expires >= self._at else ()):
                before = chain(self._recipes.of[x], depth + 1)
                own += 0 if x in needs else before.own
                shared = max(shared, before.shared + (before.own if x in needs else 0))
                expires = min(expires, before.expires)
            return chains.setdefault(recipe, _Chain(own, shared, expires))

        def price(x: Buffer) -> float:
            recipe = self._recipes.of[x]
            need = needs[x]
            if recipe.end >= self._at or x in self._recipes.outputs or (made := chain(recipe, 0)).expires < need.last:
                return math.inf
            work = made.own + _SHARED * (made.shared + need.dependents)
            return work / x.bytes / math.sqrt(need.first - self._at + 1)

        best = min(candidates, key=price, default=None)
        return [best] if best and price(best) < math.inf else []


def _joined(needs: Iterable[_Need]) -> _Need:
    firsts, lasts, dependents = zip(*needs, strict=True)
    return _Need(min(firsts), max(lasts), max(dependents))
