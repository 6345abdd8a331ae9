"""The fusion pass. It decides which results are stored. The others are computed again wherever they are used."""

import collections
import functools
from collections.abc import Generator

import torch

from keras_dml import layout
from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.compiler.passes.fusion import access, grouping, literals, reductions, versions
from keras_dml.compiler.passes.fusion.versions import BufferVersion, Definition
from keras_dml.engines.base import Target
from keras_dml.kernels.ir import expressions, indices
from keras_dml.kernels.ir.nodes import REDUCTIONS, Node, Op, loads, walk
from keras_dml.kernels.ir.program import FusionGroup, Store, reach
from keras_dml.operands import Buffer, Operand, Role
from keras_dml.primitives.lowering import FEW_TERMS, At, Output, Read, address, load

_MAX_NODES = 120
_MAX_SOURCES = 10
_MAX_USES = 64  # What has more is taken in slices, as a sequence is. It is stored, so that each is contiguous.
_MAX_BROADCAST = 8  # The nodes of a result that is computed again for each element that it is broadcast to.
_SMALL = 64 << 10  # Up to this many bytes, it is the dispatch that costs.
# In instructions.
_FAR = 64
_AT_A_TIME = 256


def fuse(graph: Graph) -> Generator[None, None, Graph]:
    """Replace the instructions that have fused lowerings by loops, each of which does the work of many.

    It takes seconds for a long graph, so it yields now and then.
    """
    definitions, last = versions.trace(graph)
    inliner = _Inliner(graph.target())
    for at, definition in enumerate(definitions):
        if not at % _AT_A_TIME:
            yield
        inliner.run(at, definition)
    outputs = [x._replace(buffer=last[x.buffer].buffer) for x in graph.outputs]
    return _without_dead_stores(graph._replace(instructions=inliner.groups.finish(), outputs=outputs))


def _without_dead_stores(graph: Graph) -> Graph:
    wanted = {x.buffer for x in graph.outputs}
    kept = []
    for each in reversed(graph.instructions):
        if isinstance(group := each.op, FusionGroup):
            if not (stores := [x for x in group.stores if x.buffer in wanted or x.buffer.role is not Role.TEMPORARY]):
                continue
            each = Instruction.of(FusionGroup(group.size, stores)) if len(stores) < len(group.stores) else each
            wanted.update(x.buffer for x in each.reads)
        else:
            wanted.update(each.buffers)
        kept.append(each)
    return graph._replace(instructions=kept[::-1])


def _has_any_layout(version: BufferVersion) -> bool:
    return all(use.is_fused for use in version.uses) and len(version.uses) <= _MAX_USES


def _stored_dtype(version: BufferVersion) -> torch.dtype:
    """What has only been widened from float16 is stored as that, if no operator of DirectML's needs it."""
    is_half = version.value and version.value.op in expressions.IN_HALF and _has_any_layout(version)
    return torch.float16 if is_half else version.buffer.dtype


class _Inliner:
    """Takes a graph's instructions in order, and gives the stores that it decides on to its `groups`."""

    def __init__(self, target: Target) -> None:
        self.groups = grouping.Grouper(target)
        self._target = target
        self._at = 0
        self._depending: dict[Buffer, list[BufferVersion]] = collections.defaultdict(list)
        self._needed_until: dict[Buffer, int] = collections.defaultdict(int)
        self._from_matmuls: set[BufferVersion] = set()  # Their results, and what follows by single uses.
        self._known = functools.cache(literals.on_host)

    def run(self, at: int, definition: Definition) -> None:
        self._at = at
        (instruction, lowering, reads, writes) = definition
        for version in writes.values():
            if version.previous and not version.is_free:
                version.buffer = version.previous.buffer
        is_matmul = lowering is None and instruction.primitive and instruction.primitive.matmul
        if is_matmul or any(x in self._from_matmuls and len(x.uses) == 1 for x in reads.values()):
            self._from_matmuls.update(writes.values())
        if lowering is None:
            for version in writes.values():
                self._before_writing(version.buffer)
            names = {old: version.buffer for old, version in (writes | reads).items()}
            self.groups.add_instruction(instruction.renamed(names))
        else:
            if len(lowering.outputs) == 1:
                self._limit_sources(list(reads.values()))
            (version,) = writes.values()
            read = functools.partial(self._read, reads)
            if version.is_free and len(lowering.outputs) == 1:
                self._define(version, lowering.outputs[0], read)
            else:
                version.buffer = version.buffer.temporary() if version.is_free else version.buffer
                for output in lowering.outputs:
                    self._store_in_place(version.buffer, output, read)
        for version in writes.values():
            self._needed_until[version.buffer] = max(self._needed_until[version.buffer], version.last_use)

    def _limit_sources(self, operands: list[BufferVersion]) -> None:
        """Store an instruction's operands, if together they would need too many views."""
        values = [x.value for x in operands if x.value]
        if len(values) > 2 and len(access.sources(walk(values))) + len(operands) > grouping.MAX_VIEWS:
            for version in operands:
                self._store(version)

    def _read(self, sources: dict[Buffer, BufferVersion], x: Operand, at: At) -> Node:
        axes = zip(at[len(at) - len(x.shape) :], x.shape, x.strides, strict=True)
        index = indices.affine(((each, stride) for each, size, stride in axes if size > 1), x.offset)
        return self._element(sources[x.buffer], index)

    def _element(self, version: BufferVersion, index: Node) -> Node:
        if version.value:
            return expressions.substitute(version.value, {indices.variable("i", version.size): index})
        return self._literal(loaded := load(version.buffer, index), (index,)) or loaded

    def _with_literals(self, value: Node) -> Node:
        has_any = any(self._literal(x, x.args) for x in loads(walk([value])))
        return expressions.rewrite([value], self._literal)[0] if has_any else value

    def _literal(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is not Op.LOAD or not literals.is_known(node.buffer):
            return None
        (values, is_uniform) = self._known(node.buffer)
        (index,) = args
        if not is_uniform and indices.min_value(index) != index.max_value:
            return None
        return expressions.literal(values[min(index.max_value, len(values) - 1)].item())

    def _define(self, version: BufferVersion, output: Output, read: Read) -> None:
        """Give a version its expression. A write to part of a buffer elsewhere repeats what was there."""
        x = output.target
        previous = version.previous
        is_dense = layout.is_dense(x.shape, x.strides)
        version.size = x.elements if is_dense and not previous else x.buffer.size
        rest = i = indices.variable("i", version.size)
        at = [indices.number(0)] * len(x.shape)
        conditions = []
        for axis in sorted((axis for axis, size in enumerate(x.shape) if size > 1), key=lambda axis: -x.strides[axis]):
            whole = indices.div_mod(rest, x.strides[axis], version.size)
            at[axis] = indices.within(whole, 0, x.shape[axis])
            rest = indices.div_mod(rest, 1, x.strides[axis])
            conditions.append(expressions.inside(whole, 0, x.shape[axis]))
        conditions.append(expressions.inside(rest, 0, 1))

        def is_stored_with(part: Node) -> bool:
            whole = expressions.only_if(conditions, part, self._element(previous, i)) if previous else part
            version.value = self._with_literals(whole)
            return self._is_worth_storing(version, walk([version.value]))

        if is_stored := is_stored_with(output.value(read, at)):
            is_light = all(use.is_fused and use.elements is not None for use in version.uses)
            if previous and is_dense and is_light:  # It may be enough to store the part that is new.
                self._store_in_place(part := x.buffer.temporary(x.elements), output, read)
                is_stored = is_stored_with(load(part, indices.within(i, 0, x.elements)))
        if is_stored:
            self._store(version)
            return
        nodes = walk(filter(None, [version.value]))
        for source in access.sources(nodes):
            self._depending[source].append(version)
            self._needed_until[source] = max(self._needed_until[source], version.last_use)

    def _is_worth_storing(self, version: BufferVersion, nodes: list[Node]) -> bool:
        uses = version.uses
        size = version.size
        sources = access.sources(nodes)
        if not all(use.is_fused for use in uses):
            return True
        if any(use.elements is None for use in uses):
            return nodes[-1].op is not Op.LOAD
        if len(nodes) > _MAX_NODES or len(sources) > _MAX_SOURCES or len(uses) > _MAX_USES:
            return True
        visits = [(use.elements or 0) / size for use in uses]
        times = sum(visits)
        if terms := sum(size * x.plan.extent for x in nodes if x.op in REDUCTIONS):
            return terms > FEW_TERMS or times > 1.5 or any(use.reduces for use in uses)
        if max(visits, default=0) > 2 and sum(x.max_value < 0 for x in nodes) > _MAX_BROADCAST:
            return True
        large = access.large_loads(nodes, self._target)
        if version in self._from_matmuls and nodes[-1].op is Op.ROUND_TO_HALF and len(large) == 1 and times > 1.5:
            return True  # An epilogue stores it in place of the matmul's own result, and no use has to round again.
        own = max(size * _stored_dtype(version).itemsize, _SMALL)
        loaded = sum(min(reach(x), size) * x.buffer.dtype.itemsize for x in loads(nodes))
        if (times - 1) * loaded > 1.05 * (times + 1) * own or loaded > max(17 * size, 4 * _SMALL):
            return True
        is_scattered = any(map(access.is_strided, large)) and not access.better_axis(large, size)
        if is_scattered and (times > 1 or any(use.reduces for use in uses)):
            return True
        kept = [x for x in sources if x.role is Role.TEMPORARY and self._needed_until[x] < version.last_use]
        return version.last_use - self._at > _FAR and sum(x.bytes for x in kept) > 1.05 * own

    def _store(self, version: BufferVersion) -> None:
        """Store a version. What only fused kernels use is stored in its operands' order, so transposes cancel."""
        if version.is_stored or not (value := version.value):
            return
        version.buffer = version.buffer.temporary(dtype=_stored_dtype(version))
        version.value = None
        version.is_stored = True
        self._needed_until[version.buffer] = version.last_use
        i = indices.variable("i", version.size)
        large = access.large_loads(walk([value]), self._target) if _has_any_layout(version) else []
        if axis := access.better_axis(large, version.size):
            value = expressions.substitute(value, {i: indices.transposed(i, *axis)})
            version.value = load(version.buffer, indices.transposed(i, *axis[::-1]))
        self._add(version.size, Store(version.buffer, i, value))

    def _store_in_place(self, buffer: Buffer, output: Output, read: Read) -> None:
        x = output.target
        size = output.target.elements
        at = indices.coordinates(i := indices.variable("i", size), x.shape, layout.memory_order(x.shape, x.strides))
        index = output.place(read, at) if output.place else address(x, at)
        value = self._with_literals(output.value(read, at))
        self._before_writing(buffer)
        if any(each.buffer is buffer and each.args[0] is not index for each in loads(walk([value]))):
            self._add(size, Store(staged := buffer.temporary(size), i, value))  # Or threads would race.
            value = load(staged, i)
        self._add(size, Store(buffer, index, value))

    def _add(self, size: int, store: Store) -> None:
        for each in reductions.split_reductions(size, store, self._target):
            self.groups.add_store(*each)

    def _before_writing(self, buffer: Buffer) -> None:
        for version in self._depending.pop(buffer, ()):
            if version.last_use > self._at:
                self._store(version)
