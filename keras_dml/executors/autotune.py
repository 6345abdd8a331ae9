"""Chooses between DirectML's matmul and ours by timing both on the adapter. A driver may have far better kernels."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Sequence

import torch

from keras_dml import caches, engines
from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.compiler.passes.fusion import binding, matmuls
from keras_dml.compiler.passes.fusion.matmuls import Candidate, Choice, MatmulSite
from keras_dml.d3d12 import Refused
from keras_dml.d3d12.com import ComError
from keras_dml.executors import background, half_precision
from keras_dml.executors.background import Stage, Work
from keras_dml.executors.command_list import programs
from keras_dml.executors.command_list.executor import CommandList
from keras_dml.executors.validation import crashes, shader_trial, verdicts
from keras_dml.executors.validation.conditions import tuning_key
from keras_dml.executors.validation.verdicts import Way
from keras_dml.kernels.ir.program import MAX_GROUPS, FusedKernel, Program
from keras_dml.runtime import queues

_KIND = "choices"
_TILES = 3  # Each has a round. One more is for other splits.
_MANY = 1 << 25  # Fewer multiplications are not worth timing.
# As shares of DirectML's time.
_MARGIN = 0.95
_HOPELESS = 2.5
# As shares of all matmuls' time: that for which another tile is compiled, and for which other splits are timed.
_WORTH_A_SHADER = 0.05
_WORTH_SPLITS = 0.02
# In seconds. Where DirectML takes longer, only a part of ours is timed: it may be many times slower, and Windows resets
# a GPU that is busy for two.
_LONGEST = 0.1


def autotune(graph: Graph) -> Work[Graph]:
    """The pass that gives each large matmul its fastest kernel. A later run gets the same, from the cache."""
    tuner = _Autotuner(graph)
    sites = matmuls.sites(graph)
    contests = [*map(tuner.enter, sites)]
    yield None
    yield from tuner.run()
    outcomes = iter(contests)
    return matmuls.select(graph, lambda site: _choice(site, next(outcomes)))


@dataclasses.dataclass(eq=False)
class _Contest:
    """The timing of one matmul, wherever a graph has it."""

    key: tuple
    theirs: Graph
    site: MatmulSite
    uses: int = 0
    choice: int = 0  # Its place among the `_choices`.
    shares: dict[int, float] = dataclasses.field(default_factory=dict)  # Of DirectML's time, by the same place.
    seconds: float | None = None  # DirectML's.
    is_open: bool = True

    @property
    def weight(self) -> float:
        """Its part in a step's time."""
        return self.uses * (self.seconds or 0) * self.shares.get(self.choice, 1)

    def is_beaten_by(self, share: float) -> bool:
        """Whether this share of DirectML's time is the least so far."""
        return share < self.shares.get(self.choice, _MARGIN)

    def note(self, choice: int, share: float) -> None:
        if self.is_beaten_by(share):
            self.choice = choice
        self.shares[choice] = share

    def entrant(self, turn: int) -> int | None:
        """The candidate for a round: the middle tile, a larger one unless that was hopeless, and then a smaller."""
        middle = len(self.site.candidates) // 2 + 1
        number = (middle, middle + 1, middle - 1)[turn]
        is_hopeless = turn == 1 and self.shares[middle] > _HOPELESS
        return number if 1 <= number <= len(self.site.candidates) and not is_hopeless else None

    def in_half(self) -> list[int]:
        """The choices that compute in float16."""
        packed = len(self.site.candidates) + 1
        return [packed] * bool(self.site.packed) + [packed + 1] * half_precision.suits(self.theirs.instructions)

    def other_splits(self) -> list[int]:
        """The choices that have the two fastest tiles with another split. A part of their groups would not tell."""
        choices = _choices(self.site)
        fastest = (choices[x] for x in sorted(self.shares, key=self.shares.__getitem__)[:2] if self.shares[x] < 1)
        tiled = [x.matmul for x in fastest if isinstance(x, Candidate) and (self.seconds or 0) <= _LONGEST]
        untimed = ((at, x) for at, x in enumerate(choices) if isinstance(x, Candidate) and at not in self.shares)
        return [at for at, x in untimed if x.matmul in tiled]


def _programs(graph: Graph) -> list[Program]:
    return [x.op.program for x in graph.instructions if isinstance(x.op, FusedKernel)]


def is_small(site: MatmulSite) -> bool:
    """Whether a matmul is not worth timing."""
    return site.candidates[0].matmul.sizes.multiplications < _MANY


def _is_wrong(site: MatmulSite) -> bool:
    """Whether DirectML's kernel is known to give wrong numbers."""
    return verdicts.way_for(site.instructions[0]) is Way.OURS


def _choices(site: MatmulSite) -> list[Choice | None]:
    """DirectML's kernel, ours by their tiles, ours and DirectML's in float16 arithmetic, and ours with other splits."""
    ours = [*site.candidates, site.packed]
    others = [x._replace(splits=splits) for x in ours if x for splits in x.other_splits]
    return [None, *ours, half_precision.InHalf(site.instructions), *others]


def _choice(site: MatmulSite, contest: _Contest | None) -> Choice | None:
    if contest:
        return _choices(site)[contest.choice]
    return site.candidates[0] if _is_wrong(site) else site.default


class _Autotuner:
    """Times a graph's matmuls in rounds. Each has another tile, whose shaders are compiled side by side."""

    def __init__(self, graph: Graph) -> None:
        self._key = tuning_key(graph.device())
        self._target = graph.target()
        self._queue = queues.of(graph.device())
        self._tries_half = self._target.has_vendor and self._queue.has_float16() and not engines.current().is_dry_run()
        self._contests: dict[str, _Contest] = {}
        self._held: CommandList | None = None  # While it lives, the next uses its memory.

    def enter(self, site: MatmulSite) -> _Contest | None:
        """The contest for a matmul, unless it needs none."""
        if is_small(site) or _is_wrong(site) or matmuls.needs_shader(site.instructions[0]):
            return None
        theirs = self._standalone(site.instructions)
        if (contest := self._contests.get(text := str(theirs))) is None:
            contest = self._contests[text] = _Contest((self._key, text), theirs, site)
            if (stored := caches.read(_KIND, contest.key)) is not None:
                contest.choice = stored[0]
                contest.is_open = False
        contest.uses += 1
        return contest

    def run(self) -> Work[None]:
        contests = [x for x in self._contests.values() if x.is_open]
        contests.sort(key=lambda x: -x.uses * x.site.candidates[0].matmul.sizes.multiplications)
        for turn in range(_TILES):
            entries = yield from self._entries([x for x in contests if x.is_open], turn)
            works = [self._time(*each) for each in entries]
            if turn + 1 == _TILES and self._tries_half:
                works += yield from self._extras([(x, n) for x in contests if x.is_open for n in x.in_half()])
            yield from background.counted(Stage.TIMING, works, (turn, _TILES + 1))
        least = _WORTH_SPLITS * sum(x.weight for x in contests)
        works = yield from self._extras([(x, n) for x in contests if x.weight > least for n in x.other_splits()])
        yield from background.counted(Stage.TIMING, works, (_TILES, _TILES + 1))
        for each in (x for x in contests if x.seconds is not None):
            caches.write(_KIND, each.key, bytes([each.choice]))

    def _entries(self, contests: Sequence[_Contest], turn: int) -> Work[list[tuple[_Contest, int, Graph]]]:
        """The candidates that are worth timing in a round. The driver starts on their shaders."""
        by_shader = collections.defaultdict(list)
        for each in contests:
            if number := each.entrant(turn):
                ours = self._standalone(each.site.candidates[number - 1].instructions())
                by_shader[programs.shader_of(_programs(ours)[0]).digest].append((each, number, ours))
                if not turn:
                    self._start(ours, each.theirs)
                yield None
        least = _WORTH_A_SHADER * sum(x.weight for x in contests)
        entries = []
        for digest, alike in by_shader.items():
            if programs.is_started(self._queue, digest) or sum(each.weight for each, _, _ in alike) >= least:
                entries += alike
                self._start(*(ours for _, _, ours in alike))
                yield None
        return entries

    def _start(self, *graphs: Graph) -> None:
        for program in (x for graph in graphs for x in _programs(graph)):
            programs.start(self._queue, program)

    def _time(self, contest: _Contest, number: int, ours: Graph) -> Work[None]:
        try:
            if contest.seconds is None:
                contest.seconds = yield from self._seconds(contest.theirs)
            share = yield from self._share(ours, contest.seconds)
        except torch.OutOfMemoryError:  # It is timed in another run.
            contest.is_open = False
            contest.seconds = None
            return
        if engines.current().is_dry_run():  # Times mean nothing, so take the way of a run in which ours win.
            contest.seconds = contest.site.candidates[0].matmul.sizes.multiplications * 1e-15
            share = _MARGIN / (1 + number)
        contest.note(number, share)

    def _share(self, ours: Graph, seconds: float) -> Work[float]:
        """The time of our kernels, as a share of DirectML's."""
        ours, part = self._cut(ours, _LONGEST / max(seconds, _LONGEST))
        return (yield from self._seconds(ours)) / part / max(seconds, 1e-9)

    def _extras(self, entries: Sequence[tuple[_Contest, int]]) -> Work[list[Work[None]]]:
        """The timings of choices that a step can do without. The driver starts on their shaders."""
        works = []
        for contest, number in entries:
            choice = _choices(contest.site)[number]
            assert choice
            choice = half_precision.unguarded(choice) if isinstance(choice, Candidate) else choice
            self._start(timed := self._standalone(choice.instructions()))
            works.append(self._time_extra(contest, number, timed))
            yield None
        return works

    def _time_extra(self, contest: _Contest, number: int, timed: Graph) -> Work[None]:
        """Take such a choice if it is the fastest, and accurate. The driver may turn it down, or get it wrong."""
        if not contest.seconds:
            return
        choice = _choices(contest.site)[number]
        try:
            with contextlib.suppress(Refused, ComError):
                if isinstance(choice, Candidate):
                    share = yield from self._share(timed, contest.seconds)
                else:
                    share = (yield from self._seconds(timed)) / contest.seconds
                is_faster = contest.is_beaten_by(share) and not engines.current().is_dry_run()
                if is_faster and (yield from self._is_accurate(contest, choice)):
                    contest.note(number, share)
        except torch.OutOfMemoryError:
            contest.seconds = None

    def _is_accurate(self, contest: _Contest, choice: Choice | None) -> Work[bool]:
        if not isinstance(choice, Candidate):
            return (yield from half_precision.is_accurate(contest.theirs.instructions))
        if choice.matmul.packed:
            if not (yield from half_precision.packs_accurately(contest.theirs.device())):
                return False
            # Left to the list's own trial, a wrong shader would cost all fusion.
            yield from shader_trial.run(self._standalone(choice.instructions()).instructions[0])
        return True

    def _cut(self, graph: Graph, wanted: float) -> tuple[Graph, float]:
        """Kernels that run about this part of their groups, but enough to keep the adapter busy, and the true part."""
        groups = math.prod(_programs(graph)[0].grid)
        count = max(min(int(groups * wanted), MAX_GROUPS), self._target.matmul_groups // 4, 1)
        if wanted == 1 or count >= groups:
            return graph, 1.0

        def cut(each: Instruction) -> Instruction:
            kernel = each.op
            assert isinstance(kernel, FusedKernel)
            program = kernel.program._replace(cut=-(-math.prod(kernel.program.grid) * count // groups))
            return dataclasses.replace(each, op=kernel._replace(program=program))

        return graph._replace(instructions=[*map(cut, graph.instructions)]), count / groups

    def _seconds(self, graph: Graph) -> Work[float]:
        made = yield from CommandList.building(graph)
        with crashes.attempt(made.device, programs.SUSPECT, str(graph), "timing a matmul"):
            seconds = made.seconds()
        self._held = made
        return seconds

    def _standalone(self, instructions: Sequence[Instruction]) -> Graph:
        """Instructions as kernels on buffers of their own, which hold whatever was there."""
        kernels = binding.kernels(instructions, self._target)
        names = {x: x.temporary() for each in kernels for x in each.buffers}
        return Graph([], [each.renamed(names) for each in kernels], [])
