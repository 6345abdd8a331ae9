"""A graph as kernels over blocks of memory, in groups that need no barrier, and cut into short submissions."""

import dataclasses
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from keras_dml import engines
from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.d3d12 import Region
from keras_dml.d3d12.commands import Kernel
from keras_dml.d3d12.queues import Queue
from keras_dml.executors.command_list import compiling
from keras_dml.kernels.ir.program import FusedKernel
from keras_dml.operands import Buffer, Operand, Role
from keras_dml.primitives import directml, movement

# What a slow GPU takes, in seconds, for a dispatch, a byte and a multiplication. Between two submissions the desktop
# gets its turn, even on a GPU that cannot interrupt one.
_DISPATCH = 20e-6
_BYTE = 1 / 20e9
_MULTIPLICATION = 1 / 100e9
SUBMISSION = 0.05
_ALONE = 4 << 20  # A kernel that touches this many bytes fills the GPU, so its memory need not wait for its neighbours.
_SMALL = 256 << 10  # Writing over a buffer of this many bytes saves too little to be worth a barrier.


@dataclasses.dataclass(eq=False)
class MemoryBlock:
    """Memory for one buffer or more. One with no home gets a place in the arena."""

    size: int
    home: Region | None = None


class BlockRange(NamedTuple):
    """Some bytes of a block."""

    block: MemoryBlock
    size: int
    offset: int = 0


class Transfer(NamedTuple):
    """A copy from or to a tensor that is another in each call."""

    tensor: int  # Its place among the inputs and then the outputs.
    inward: bool


class Launch(NamedTuple):
    """One dispatch of a kernel, on blocks that have no addresses yet."""

    kernel: Kernel
    inputs: Sequence[BlockRange | None]
    outputs: Sequence[BlockRange]
    temporary: BlockRange | None
    label: tuple[str, Sequence[Operand]]  # Its name and operands, for a profile.
    multiplications: int = 0
    transfer: Transfer | None = None

    @property
    def reads(self) -> list[BlockRange]:
        return [use for use in self.inputs if use]

    @property
    def writes(self) -> list[BlockRange]:
        return [*self.outputs, self.temporary] if self.temporary else list(self.outputs)

    @property
    def bytes(self) -> int:
        return sum(use.size for use in (*self.reads, *self.outputs))


def _overwritable(each: Instruction) -> list[Buffer]:
    """The operands' buffers that the result could be written over, if nothing needs them afterwards."""
    if not (each.primitive and each.primitive.can_overwrite):
        return []
    out = each.writes[0]
    unlike = {
        x.buffer for x in each.reads if (x.layout, x.dtype, x.buffer.size) != (out.layout, out.dtype, out.buffer.size)
    }
    return [x.buffer for x in each.reads if x.buffer not in unlike]


def copied_outputs(graph: Graph) -> list[Buffer]:
    """The buffers that each run copies out of the arena."""
    return list(dict.fromkeys(x.buffer for x in graph.usual_outputs))


class Schedule:
    """A graph's compiled kernels in their order, with the copies of its inputs and outputs."""

    def __init__(self, graph: Graph, queue: Queue, compiled: compiling.Compiled) -> None:
        self.queue = queue
        self.blocks: dict[Buffer, MemoryBlock] = {}
        self._homes: dict[tuple[int, int], MemoryBlock] = {}
        written = {x.buffer for each in graph.instructions for x in each.writes}
        outputs = copied_outputs(graph)
        self.left = list(dict.fromkeys(x.buffer for x in graph.outputs if x.buffer not in outputs))
        last = graph.last_uses()
        edges = list(enumerate([*(x.buffer for x in graph.inputs), *outputs]))
        inward = [(at, x) for at, x in edges if x.role is Role.INPUT and x in last]
        outward = [(at, x) for at, x in edges if x in written]
        last |= {x: len(graph.instructions) for _, x in outward}

        work = {at: x for at, x in enumerate(graph.instructions) if x.op is not movement.empty}
        kernels = compiled.operators

        def transfer(at: int, buffer: Buffer, is_inward: bool) -> Launch:
            uses = [self._use(whole := buffer.flat)]
            sides, name = (([], uses), "input") if is_inward else ((uses, []), "output")
            return Launch(kernels[compiling.copier(buffer)], *sides, None, (name, [whole]), 0, Transfer(at, is_inward))

        launches = [transfer(*each, True) for each in inward]
        self.pauses: dict[int, list[Instruction]] = {}  # What the host does, after this many launches.
        for at, each in work.items():
            if each.is_on_host:
                self.pauses.setdefault(len(launches), []).append(each)
                continue
            if isinstance(each.op, FusedKernel):
                launches.append(self._fused(each, each.op, compiled.programs[each.op.program]))
                continue
            call = compiled.call(each)
            kernel = kernels[call.operator]
            self._overwrite(each, [x for x in each.buffers if last[x] == at])
            temporary = BlockRange(MemoryBlock(kernel.temporary), kernel.temporary) if kernel.temporary else None
            uses = [self._use(x) if x else None for x in call.inputs], [self._use(x) for x in call.outputs]
            label = each.name, [*filter(None, call.inputs), *call.outputs]
            launches.append(Launch(kernel, *uses, temporary, label, call.multiplications))
        self.launches = launches + [transfer(*each, False) for each in outward]
        for buffer in self.left:
            self._block(buffer)

    def _fused(self, each: Instruction, op: FusedKernel, kernel: Kernel) -> Launch:
        views = [*each.args[0], *each.writes]
        count = len(each.args[0])
        spans = zip(views, op.spans, strict=True)
        uses = [BlockRange(self._block(x.buffer), directml.padded(size), offset) for x, (offset, size) in spans]
        label = each.name, sorted(views, key=lambda x: -x.elements)
        return Launch(kernel, uses[:count], uses[count:], None, label, op.multiplications)

    def _block(self, buffer: Buffer) -> MemoryBlock:
        if buffer not in self.blocks:
            block = MemoryBlock(directml.padded(buffer.bytes))
            if buffer.tensor is not None:  # Several buffers may be views of one allocation.
                home = engines.current().region(buffer.tensor)
                block = self._homes.setdefault(home[:2], MemoryBlock(home.size, home))
            self.blocks[buffer] = block
        return self.blocks[buffer]

    def _use(self, x: Operand) -> BlockRange:
        return BlockRange(self._block(x.buffer), directml.describe(x).bytes)

    def _overwrite(self, each: Instruction, dying: list[Buffer]) -> None:
        """Let an elementwise result take the place of an operand that dies here."""
        result = each.writes[0]
        is_new = result.buffer not in self.blocks and result.buffer.tensor is None
        if not is_new or result.buffer.bytes <= _SMALL:
            return
        for buffer in _overwritable(each):
            if buffer in dying and buffer.tensor is None and buffer in self.blocks:
                self.blocks[result.buffer] = self.blocks[buffer]
                return

    def barrier_groups(self) -> list[list[Launch]]:
        """The launches in their order, cut wherever one must wait for the last."""
        barrier_groups: list[list[Launch]] = []
        read: set[MemoryBlock] = set()
        written: set[MemoryBlock] = set()
        is_full = True
        for number, launch in enumerate(self.launches):
            is_full |= number in self.pauses
            reads = {use.block for use in launch.reads}
            writes = {use.block for use in launch.writes}
            is_large = launch.bytes > _ALONE
            if is_full or is_large or not (written.isdisjoint(reads | writes) and read.isdisjoint(writes)):
                barrier_groups.append([])
                read = set()
                written = set()
            barrier_groups[-1].append(launch)
            read |= reads
            written |= writes
            is_full = is_large or len(barrier_groups[-1]) == 64
        return barrier_groups

    def lives(self, barrier_groups: Sequence[Sequence[Launch]]) -> dict[MemoryBlock, tuple[int, int]]:
        """The first and the last barrier group in which each block of the arena holds something."""
        lives: dict[MemoryBlock, tuple[int, int]] = {}
        uses = [
            (at, use.block) for at, group in enumerate(barrier_groups) for x in group for use in (*x.reads, *x.writes)
        ]
        for at, block in [*uses, *((len(barrier_groups), self.blocks[buffer]) for buffer in self.left)]:
            if block.home is None:
                lives[block] = (lives.get(block, (at,))[0], at)
        return lives


def slow_seconds(size: int, multiplications: int) -> float:
    """How long a slow GPU takes for a dispatch that touches so many bytes."""
    return _DISPATCH + size * _BYTE + multiplications * _MULTIPLICATION


def submissions(
    barrier_groups: Sequence[Sequence[Launch]], pauses: Container[int] = ()
) -> Iterator[list[Sequence[Launch]]]:
    """The barrier groups in runs that are short on a slow GPU, and that end at each pause."""
    taken: list[Sequence[Launch]] = []
    total = 0.0
    count = 0
    for group in barrier_groups:
        seconds = sum(slow_seconds(launch.bytes, launch.multiplications) for launch in group)
        if taken and (total + seconds > SUBMISSION or count in pauses):
            yield taken
            taken = []
            total = 0.0
        taken.append(group)
        total = total + seconds
        count = count + len(group)
    if taken:
        yield taken
