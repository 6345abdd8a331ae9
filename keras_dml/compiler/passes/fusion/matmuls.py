"""Offers kernels of our own for matmuls and convolutions, with the loop after each as its epilogue."""

import bisect
import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch

from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.compiler.passes.fusion import binding, lowerings, matvec, split_k, tiles
from keras_dml.compiler.passes.simplify import eliminate_dead_code
from keras_dml.engines.base import Target
from keras_dml.kernels.ir import indices
from keras_dml.kernels.ir.expressions import apply, substitute
from keras_dml.kernels.ir.nodes import Node, Op, loads, walk
from keras_dml.kernels.ir.program import FusionGroup, Matmul, Packed, Store
from keras_dml.operands import Buffer, Operand, Role
from keras_dml.primitives.lowering import load

_MAX_EPILOGUE = 40  # In nodes. They are repeated for each of a thread's results.


class Choice(Protocol):
    """What takes the place of a matmul and its epilogue."""

    def instructions(self) -> list[Instruction]: ...


class Candidate(NamedTuple):
    """A tiled or a matrix-vector kernel that could take the place of a matmul and its epilogue."""

    matmul: Matmul
    splits: int  # Into how many parts k is cut.
    is_matvec: bool = False
    other_splits: Sequence[int] = ()  # Those that are worth timing too.

    def instructions(self) -> list[Instruction]:
        first, *sums = split_k.split(self.matmul, self.splits) if self.splits > 1 else (self.matmul,)
        kernel = Instruction.of(matvec.as_loop(first)) if self.is_matvec else binding.matmul_kernel(first)
        return [kernel, *map(Instruction.of, sums)]


class MatmulSite(NamedTuple):
    """A matmul of a graph, for which there is a choice."""

    instructions: list[Instruction]  # DirectML's, and then any epilogue.
    candidates: list[Candidate]  # With ever larger tiles.
    packed: Candidate | None = None  # One in float16 arithmetic, which needs an adapter that has that.

    @property
    def default(self) -> Candidate | None:
        """The choice where nothing is timed."""
        middle = self.candidates[len(self.candidates) // 2]
        return middle if middle.is_matvec or needs_shader(self.instructions[0]) else None


Choose = Callable[[MatmulSite], Choice | None]  # None keeps DirectML's kernel.


def needs_shader(each: Instruction) -> bool:
    """Whether it is a matmul that DirectML cannot do, as one with quantized weights is."""
    return bool(each.primitive and each.primitive.matmul and each.primitive.kernel and not each.primitive.directml)


def own_kernels(graph: Graph) -> Graph:
    """The pass that gives kernels to the matmuls that DirectML cannot do, and leaves all else as it is."""

    def kernels(each: Instruction) -> list[Instruction]:
        if not (needs_shader(each) and (matmul := lowerings.as_matmul(each))):
            return [each]
        chosen = MatmulSite([each], _candidates(matmul, graph.target())).default
        assert chosen
        return binding.kernels(chosen.instructions(), graph.target())

    return graph._replace(instructions=[x for each in graph.instructions for x in kernels(each)])


def select(graph: Graph, choose: Choose) -> Graph:
    """Replace the matmuls for which a candidate is chosen."""
    uses = _Uses(graph)
    target = graph.target()
    absorbed: set[Instruction] = set()
    kept: list[Instruction] = []
    for at, each in enumerate(graph.instructions):
        if matmul := lowerings.as_matmul(each):
            theirs = list(each.expansion or [each])
            if group := uses.epilogue(each.writes[0], at):
                matmul = _with_epilogue(matmul, group[1], uses.is_shared(each.writes[0].buffer))
                theirs.append(group[0])
            left, casts = uses.from_weights(matmul.left, at) if matmul.taps > 1 else (matmul.left, [])
            matmul = matmul._replace(left=left)
            is_half = each.writes[0].dtype is torch.float16 and not (needs_shader(each) or matvec.suits(matmul))
            site = MatmulSite(theirs, _candidates(matmul, target), packed(matmul, target) if is_half else None)
            if chosen := choose(site):
                absorbed.update(theirs)
                kept += *casts, *chosen.instructions()
                continue
        if each not in absorbed:
            kept.append(each)
    return eliminate_dead_code(graph._replace(instructions=kept))


def sites(graph: Graph) -> list[MatmulSite]:
    """What `select` will ask about, in its order."""
    found: list[MatmulSite] = []
    select(graph, found.append)
    return found


class _Uses:
    """Which instructions read and write each buffer."""

    def __init__(self, graph: Graph) -> None:
        self._instructions = graph.instructions
        self._leaving = {x.buffer for x in graph.outputs}
        self._reads: dict[Buffer, list[int]] = collections.defaultdict(list)
        self._writes: dict[Buffer, list[int]] = collections.defaultdict(list)
        for at, each in enumerate(graph.instructions):
            for side, times in ((each.reads, self._reads), (each.writes, self._writes)):
                for x in side:
                    times[x.buffer].append(at)

    def _is_unchanged(self, x: Buffer, start: int, end: int) -> bool:
        """Whether nothing writes to a buffer after one instruction, and up to another."""
        return bisect.bisect(self._writes[x], start) == bisect.bisect(self._writes[x], end)

    def from_weights(self, operand: Node, at: int) -> tuple[Node, list[Instruction]]:
        """An operand that loads weights in their own order, not DirectML's, and any loops that make them float16."""
        casts = []
        for each in loads(walk([operand])):
            made, *others = self._writes[each.buffer] or [at]
            if others or made >= at or not isinstance(group := self._instructions[made].op, FusionGroup):
                continue
            i = indices.variable("i", group.size)
            copy, *rest = (x for x in group.stores if x.buffer is each.buffer)
            is_copy = not rest and copy.address is i and group.size == each.buffer.size
            source = copy.value.args[0] if copy.value.op is Op.ROUND_TO_HALF else copy.value
            is_weight = loads(walk([source])) == [source] and source.buffer.role is Role.STATE
            is_weight = is_weight and (source is copy.value or source.buffer.size == group.size)
            if is_copy and is_weight and self._is_unchanged(source.buffer, made - 1, at):
                if source is not copy.value:
                    casts.append(cast := _to_half(source.buffer))
                    source = load(cast.writes[0].buffer, source.args[0])
                operand = substitute(operand, {each: substitute(source, {i: each.args[0]})})
        return operand, casts

    def is_shared(self, x: Buffer) -> bool:
        """Whether a result has more than one use."""
        return x in self._leaving or len(self._reads[x]) > 1

    def epilogue(self, x: Operand, at: int) -> tuple[Instruction, FusionGroup] | None:
        """The first reader of a result, if it takes each element once and could run as soon as that is made."""
        is_own = x.buffer.role is Role.TEMPORARY and self._writes[x.buffer] == [at]
        if not is_own or not x.is_whole() or not self._reads[x.buffer]:
            return None
        group = self._instructions[later := self._reads[x.buffer][0]].op
        if not isinstance(group, FusionGroup) or group.size != x.elements:
            return None
        is_light = not group.plans and len(group.nodes) <= _MAX_EPILOGUE
        is_in_order = group.reads[x.buffer] == [indices.variable("i", x.elements)]
        are_new = all(each.role is Role.TEMPORARY and self._writes[each][0] == later for each in group.writes)
        are_ready = all(self._is_unchanged(each, at, later) for each in group.reads)
        return (self._instructions[later], group) if is_light and is_in_order and are_new and are_ready else None


def _to_half(x: Buffer) -> Instruction:
    i = indices.variable("i", x.size)
    store = Store(x.temporary(dtype=torch.float16), i, apply(Op.ROUND_TO_HALF, load(x, i)))
    return Instruction.of(FusionGroup(x.size, [store]))


def _with_epilogue(matmul: Matmul, group: FusionGroup, is_kept: bool) -> Matmul:
    """A matmul that does a loop's stores, and its own too if its result `is_kept`."""
    (result,) = matmul.stores
    i = indices.variable("i", group.size)
    changes = {load(result.buffer, i): result.value, i: result.address}
    stores = (Store(x.target, substitute(x.address, changes), substitute(x.value, changes)) for x in group.stores)
    return matmul._replace(stores=(*[result] * is_kept, *stores))


def _candidates(matmul: Matmul, target: Target) -> list[Candidate]:
    if matvec.suits(matmul):
        return [Candidate(matmul, matvec.parts(matmul, target), is_matvec=True)]
    fitted = {(x.rows, x.columns): x for x in (tiles.fitted(each, matmul.sizes) for each in target.tiles)}
    return [_split(tiles.tiled(matmul, x), target) for x in fitted.values()]


def _split(tiled: Matmul, target: Target) -> Candidate:
    splits = split_k.count(tiled, target)
    return Candidate(tiled, splits, other_splits=sorted(split_k.other_counts(tiled, target) - {splits}))


def packed(matmul: Matmul, target: Target) -> Candidate:
    """The kernel in float16 arithmetic for a matmul of float16 operands.

    Its products are scaled by the root of k or more, so those that underflow cost a sum no more than its own rounding.
    """
    scale = 1 << -(-(matmul.sizes.k - 1).bit_length() // 4)
    tiled = tiles.tiled(matmul._replace(packed=Packed(scale)), tiles.fitted(target.packed_tile, matmul.sizes))
    return _split(tiled, target)
