"""What a thread knows of its surroundings (handles, constants, ids, barriers), and the entry points that start one."""

import dataclasses
import math
import re

from .builder import BITS, Builder
from .metadata import integer
from .opcodes import SYNC_THREAD_GROUP, DxilOp, ResourceClass

# Each operation, and which of its operands must be known while it is written.
LITERAL_OPERANDS = {
    DxilOp.CREATE_HANDLE: (0,),
    DxilOp.CBUFFER_LOAD_LEGACY: (),
    DxilOp.BARRIER: (0,),
    DxilOp.THREAD_ID: (0,),
    DxilOp.GROUP_ID: (0,),
    DxilOp.THREAD_ID_IN_GROUP: (0,),
    DxilOp.FLAT_THREAD_ID_IN_GROUP: (),
}

_MAX_VIEWS = 32

# `kernel` is the struct of native/engine_cpu.c.
_CPU_ENTRY = """
define internal void @run(ptr noalias readonly dereferenceable(1028) %arguments, i32 %x, i32 %y, i32 %z,
                          i32 %first, i32 %count, ptr %barrier) {{
start:
  %end = add i32 %first, %count
  br label %loop
loop:
  %turn = phi i32 [ %first, %start ], [ %next, %loop ]
  {body}
  %next = add i32 %turn, 1
  %more = icmp ult i32 %next, %end
  br i1 %more, label %loop, label %done
done:
  ret void
}}
@kernel = constant {{ ptr, i32, i32, i32, i32, i32 }} {{
  ptr @run, i32 {threads}, i32 {has_barriers:d}, i32 {has_doubles:d}, i32 {reads}, i32 {writes}
}}
"""
_PTX_ENTRY = """
define void @kernel(ptr byval(%arguments) align 8 %arguments) {{
  {body}
  ret void
}}
!nvvm.annotations = !{{!0}}
!0 = !{{ptr @kernel, !"kernel", i32 1, !"maxntidx", i32 {threads}}}
"""


@dataclasses.dataclass
class Traits:
    """What the engine is told of a shader. `reads` and `writes` have a bit for each register."""

    has_barriers: bool = False
    reads: int = 0
    writes: int = 0

    def note(self, registers: range, *, reads: bool = False, writes: bool = False) -> None:
        bits = sum(1 << register for register in range(_MAX_VIEWS) if register in registers)
        self.reads |= bits * reads
        self.writes |= bits * writes


def waits_for_group(op: DxilOp, operands: list[str]) -> bool:
    """Whether an operation is a barrier that waits for the whole group. Other barriers only order memory."""
    return op == DxilOp.BARRIER and bool(integer(operands[0]) & SYNC_THREAD_GROUP)


def write(b: Builder, op: DxilOp, result: str, a: list[str], type_: str, group_size: list[int]) -> str:
    if op == DxilOp.CREATE_HANDLE:
        if integer(a[0]) not in (ResourceClass.UAV, ResourceClass.CBUFFER):
            raise NotImplementedError(f"resource class {integer(a[0])}")
        return b.pack(result, [b.cast("inttoptr", a[2], "ptr")])
    if op == DxilOp.CBUFFER_LOAD_LEGACY:
        return b.pack(result, _constant_row(b, a[1], type_))
    if op != DxilOp.BARRIER:
        return _identifier(b, op, a, group_size)
    if waits_for_group(op, a):
        if b.ptx:
            b.call("void", "llvm.nvvm.barrier0")
        else:
            barrier = b.emit("ptr", "extractvalue %thread %t, 3")
            b.emit("void", f"call void {barrier.split()[1]}()")
    return "void"


def entry_point(b: Builder, group_size: list[int], traits: Traits, code: str) -> str:
    """What the engine calls to run `code`: a loop over some of a group's threads, or a CUDA kernel."""
    threads = math.prod(group_size)
    if b.ptx:
        group = [b.call("i32", f"llvm.nvvm.read.ptx.sreg.ctaid.{axis}") for axis in "xyz"]
        flat = b.call("i32", "llvm.nvvm.read.ptx.sreg.tid.x")
        barrier = "ptr null"
    else:
        group = ["i32 %x", "i32 %y", "i32 %z"]
        barrier = "ptr %barrier"
        backward = b.call("i1", "is_strict", b.pack("%thread", ["ptr %arguments"]))
        flat = b.select(backward, b.op("sub", f"i32 {threads - 1}", "%turn"), "i32 %turn")
    x, y, _ = group_size
    local = [b.op("urem", flat, x), b.op("urem", b.op("udiv", flat, x), y), b.op("udiv", flat, x * y)]
    thread = b.pack("%thread", ["ptr %arguments", b.pack("[3 x i32]", group), b.pack("[3 x i32]", local), barrier])
    body = "\n  ".join([*b.lines, f"call void @shader({thread})"])
    template = _PTX_ENTRY if b.ptx else _CPU_ENTRY
    has_doubles = bool(re.search(r"\bdouble\b", code))
    return template.format(body=body, threads=threads, has_doubles=has_doubles, **vars(traits))


def _constant_row(b: Builder, row: str, type_: str) -> list[str]:
    """Load one of the root constants' 16 rows of 128 bits."""
    per_row = 128 // BITS[type_]
    base = b.emit("ptr", "extractvalue %thread %t, 0")
    first = b.op("mul", b.op("and", row, 15), per_row)
    cells = [b.emit("ptr", f"getelementptr {type_}, {base}, {b.op('add', first, k)}") for k in range(per_row)]
    return [b.emit(type_, f"load {type_}, {cell}, !invariant.load !{{}}") for cell in cells]


def _identifier(b: Builder, op: DxilOp, a: list[str], size: list[int]) -> str:
    group, local = ([b.emit("i32", f"extractvalue %thread %t, {k}, {axis}") for axis in range(3)] for k in (1, 2))
    if op == DxilOp.FLAT_THREAD_ID_IN_GROUP:
        row = b.op("add", b.op("mul", local[2], size[1]), local[1])
        return b.op("add", b.op("mul", row, size[0]), local[0])
    axis = integer(a[0])
    if op == DxilOp.THREAD_ID:
        return b.op("add", b.op("mul", group[axis], size[axis]), local[axis])
    return group[axis] if op == DxilOp.GROUP_ID else local[axis]
