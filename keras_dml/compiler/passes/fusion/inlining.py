"""Decides which results are stored. The others are computed again, from what is stored, wherever they are used."""

import collections
import dataclasses
import functools

from torch import Tensor

from keras_dml import layout
from keras_dml.compiler.graph import Buffer, Graph, Operand, Role
from keras_dml.compiler.passes.fusion import access, grouping, teams, versions
from keras_dml.compiler.passes.fusion.definitions import FEW_TERMS, At, Piece, Read
from keras_dml.compiler.passes.fusion.versions import Action, Version
from keras_dml.kernels.ir import expressions, indices
from keras_dml.kernels.ir.nodes import Node, walk
from keras_dml.kernels.ir.program import Store
from keras_dml.tensors import buffers, memory

_MAX_NODES, _MAX_SOURCES = 120, 10
_MAX_USES = 64  # What has more is taken in slices, as a sequence is. It is stored, so that each is contiguous.
_MAX_BROADCAST = 8  # The nodes of a result that is computed again for each element that it is broadcast to.
_SMALL = 64 << 10  # Up to this many bytes, it is the dispatch that costs.
_FAR = 64  # In instructions.
_MAX_KNOWN = 1 << 15  # A constant of up to this many elements is read back, to be a literal where it can.


def inline(graph: Graph) -> tuple[list[grouping.Item], list[Operand]]:
    """Groups of stores among the instructions that are left, and the graph's outputs."""
    actions, last = versions.trace(graph)
    inliner = _Inliner()
    for at, action in enumerate(actions):
        inliner.run(at, action)
    return inliner.groups.finish(), [x._replace(buffer=last[x.buffer].buffer) for x in graph.outputs]


class _Inliner:
    def __init__(self) -> None:
        self.groups, self._at = grouping.Groups(), 0
        self._depending: dict[Buffer, list[Version]] = collections.defaultdict(list)
        self._needed_until: dict[Buffer, int] = collections.defaultdict(int)
        self._known = functools.cache(_on_host)

    def run(self, at: int, action: Action) -> None:
        self._at, (instruction, definition, reads, writes) = at, action
        for version in writes.values():
            if version.previous and not version.is_free:
                version.buffer = version.previous.buffer
        if definition is None:
            for version in writes.values():
                self._before_writing(version.buffer)
            names = {old: version.buffer for old, version in (writes | reads).items()}
            self.groups.add_instruction(instruction.renamed(names))
        else:
            if len(definition.pieces) == 1:
                self._limit_sources(list(reads.values()))
            (version,), read = writes.values(), functools.partial(self._read, reads)
            if version.is_free and len(definition.pieces) == 1:
                self._define(version, definition.pieces[0], read)
            else:
                version.buffer = _temporary(version.buffer) if version.is_free else version.buffer
                for piece in definition.pieces:
                    self._store_in_place(version.buffer, piece, read)
        for version in writes.values():
            self._needed_until[version.buffer] = max(self._needed_until[version.buffer], version.last_use)

    def _limit_sources(self, operands: list[Version]) -> None:
        """Stores an instruction's operands, if together they would need too many views."""
        values = [x.value for x in operands if x.value]
        if len(values) > 2 and len(access.sources(walk(values))) + len(operands) > grouping.MAX_VIEWS:
            for version in operands:
                self._store(version)

    def _read(self, sources: dict[Buffer, Version], x: Operand, at: At) -> Node:
        axes = zip(at[len(at) - len(x.shape) :], x.shape, x.strides, strict=True)
        place = indices.total((index, stride) for index, size, stride in axes if size > 1)
        return self._element(sources[x.buffer], place)

    def _element(self, version: Version, place: Node) -> Node:
        if version.value:
            return expressions.substitute(version.value, {indices.variable("i", version.size): place})
        return self._literal(load := access.load(version.buffer, place), (place,)) or load

    def _with_literals(self, value: Node) -> Node:
        has_any = any(self._literal(x, x.args) for x in walk([value]) if x.op == "load")
        return expressions.rewrite([value], self._literal)[0] if has_any else value

    def _literal(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op != "load" or not _is_known(node.detail):
            return None
        (values, is_uniform), (place,) = self._known(node.detail), args
        if not is_uniform and indices.low(place) != place.high:
            return None
        return expressions.literal(values[min(place.high, len(values) - 1)].item())

    def _define(self, version: Version, piece: Piece, read: Read) -> None:
        """A write to part of a buffer is one to all of it, which elsewhere repeats what was there."""
        x, previous = piece.target, version.previous
        is_dense = layout.is_dense(x.shape, x.strides)
        version.size = x.elements if is_dense and not previous else x.buffer.size
        rest = i = indices.variable("i", version.size)
        at, conditions = [indices.number(0)] * len(x.shape), []
        for axis in sorted((axis for axis, size in enumerate(x.shape) if size > 1), key=lambda axis: -x.strides[axis]):
            whole = indices.digit(rest, x.strides[axis], version.size)
            at[axis], rest = indices.within(whole, 0, x.shape[axis]), indices.digit(rest, 1, x.strides[axis])
            conditions.append(expressions.inside(whole, 0, x.shape[axis]))
        conditions.append(expressions.inside(rest, 0, 1))

        def is_stored_with(part: Node) -> bool:
            whole = expressions.only_if(conditions, part, self._element(previous, i)) if previous else part
            version.value = self._with_literals(whole)
            return self._is_worth_storing(version, walk([version.value]))

        if is_stored := is_stored_with(piece.value(read, at)):
            is_light = all(use.is_fused and use.elements is not None for use in version.uses)
            if previous and is_dense and is_light:  # It may be enough to store the part that is new.
                self._store_in_place(part := _temporary(x.buffer, x.elements), piece, read)
                is_stored = is_stored_with(access.load(part, indices.within(i, 0, x.elements)))
        if is_stored:
            self._store(version)
            return
        nodes = walk(filter(None, [version.value]))
        for source in access.sources(nodes):
            self._depending[source].append(version)
            self._needed_until[source] = max(self._needed_until[source], version.last_use)

    def _is_worth_storing(self, version: Version, nodes: list[Node]) -> bool:
        uses, size, sources = version.uses, version.size, access.sources(nodes)
        if not all(use.is_fused for use in uses):
            return True
        if any(use.elements is None for use in uses):
            return nodes[-1].op != "load"
        if len(nodes) > _MAX_NODES or len(sources) > _MAX_SOURCES or len(uses) > _MAX_USES:
            return True
        visits = [(use.elements or 0) / size for use in uses]
        if terms := sum(size * x.detail[1].extent for x in nodes if x.op == "reduce"):
            return terms > FEW_TERMS or sum(visits) > 1.5 or any(use.reduces for use in uses)
        if max(visits, default=0) > 2 and sum(x.high < 0 for x in nodes) > _MAX_BROADCAST:
            return True
        own, times = max(size * version.buffer.dtype.itemsize, _SMALL), sum(visits)
        loaded = sum(min(access.reach(x), size) * x.detail.dtype.itemsize for x in nodes if x.op == "load")
        if (times - 1) * loaded > 1.05 * (times + 1) * own or loaded > max(17 * size, 4 * _SMALL):
            return True
        is_scattered = any(map(access.is_across, nodes)) and not access.better_axis(nodes, size)
        if is_scattered and (times > 1 or any(use.reduces for use in uses)):
            return True
        kept = [x for x in sources if x.role is Role.TEMPORARY and self._needed_until[x] < version.last_use]
        return version.last_use - self._at > _FAR and sum(x.bytes for x in kept) > 1.05 * own

    def _store(self, version: Version) -> None:
        """What only fused kernels use is stored in the order of its operands. So transposes cancel."""
        if version.is_stored or not (value := version.value):
            return
        version.buffer, version.value, version.is_stored = _temporary(version.buffer), None, True
        self._needed_until[version.buffer], i = version.last_use, indices.variable("i", version.size)
        is_free = all(use.is_fused for use in version.uses) and len(version.uses) <= _MAX_USES
        if is_free and (axis := access.better_axis(walk([value]), version.size)):
            value = expressions.substitute(value, {i: indices.transposed(i, *axis)})
            version.value = access.load(version.buffer, indices.transposed(i, *axis[::-1]))
        self._add(version.size, Store(version.buffer, i, value))

    def _store_in_place(self, buffer: Buffer, piece: Piece, read: Read) -> None:
        x, size = piece.target, piece.target.elements
        at = indices.coordinates(i := indices.variable("i", size), x.shape, layout.memory_order(x.shape, x.strides))
        place = indices.total(zip(at, x.strides, strict=True), piece.offset)
        value = self._with_literals(piece.value(read, at))
        self._before_writing(buffer)
        if any(load.op == "load" and load.detail is buffer and load.args[0] is not place for load in walk([value])):
            self._add(size, Store(aside := _temporary(buffer, size), i, value))  # Or threads would race.
            value = access.load(aside, i)
        self._add(size, Store(buffer, place, value))

    def _add(self, size: int, store: Store) -> None:
        for each in teams.share_out(size, store):
            self.groups.add_store(*each)

    def _before_writing(self, buffer: Buffer) -> None:
        for version in self._depending.pop(buffer, ()):
            if version.last_use > self._at:
                self._store(version)


def _temporary(like: Buffer, size: int | None = None) -> Buffer:
    return dataclasses.replace(like, role=Role.TEMPORARY, size=size or like.size, tensor=None)


def literals(buffer: Buffer) -> bytes:
    """All that kernels may have built in of a buffer's contents."""
    return _on_host(buffer)[0].numpy().tobytes() if _is_known(buffer) else b""


def _is_known(buffer: Buffer) -> bool:
    return buffer.is_constant and buffer.size <= _MAX_KNOWN


def _on_host(constant: Buffer) -> tuple[Tensor, bool]:
    """Its elements, and whether they all have the same bits."""
    values = memory.fetch(buffers.restride(constant.tensor, (constant.size,), (1,)))
    data = values.numpy().tobytes()
    return values, data == data[: constant.dtype.itemsize] * constant.size
