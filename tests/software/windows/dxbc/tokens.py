"""Decodes the bytecode: 32-bit tokens, laid out as in Microsoft's d3d12TokenizedProgramFormat.hpp."""

import struct
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

# Runs of consecutive opcodes, under the number of their first. What compute shaders lack is left out.
_RUNS = {
    0: "add and break breakc",
    6: "case continue continuec",
    10: "default",
    14: "div dp2 dp3 dp4 else",
    21: "endif endloop endswitch eq exp frc ftoi ftou ge iadd if ieq ige ilt imad imax imin imul ine ineg ishl ishr "
    "itof",
    47: "log loop lt mad min max customdata mov movc mul ne nop not or",
    62: "ret retc round_ne round_ni round_pi round_z rsq",
    75: "sqrt switch sincos udiv ult uge umul umad umax umin ushr utof xor",
    89: "dcl_constant_buffer",
    95: "dcl_input",
    104: "dcl_temps dcl_indexable_temp dcl_global_flags",
    121: "bufinfo",
    129: "rcp f32tof16 f16tof32 uaddc usubb countbits firstbit_hi firstbit_lo firstbit_shi ubfe ibfe bfi bfrev swapc",
    155: "dcl_thread_group dcl_uav_typed dcl_uav_raw dcl_uav_structured dcl_tgsm_raw dcl_tgsm_structured",
    163: "ld_uav_typed store_uav_typed ld_raw store_raw ld_structured store_structured atomic_and atomic_or atomic_xor "
    "atomic_cmp_store atomic_iadd atomic_imax atomic_imin atomic_umax atomic_umin",
    180: "imm_atomic_iadd imm_atomic_and imm_atomic_or imm_atomic_xor imm_atomic_exch imm_atomic_cmp_exch "
    "imm_atomic_imax imm_atomic_imin imm_atomic_umax imm_atomic_umin sync dadd dmax dmin dmul deq dge dlt dne dmov "
    "dmovc dtof ftod",
    210: "ddiv dfma drcp",
    214: "dtoi dtou itod utod",
}
NAMES = {first + k: name for first, run in _RUNS.items() for k, name in enumerate(run.split())}
_DECLARE_AN_OPERAND = ("dcl_uav", "dcl_tgsm")
_EXTENDED = 1 << 31


class Kind(IntEnum):
    TEMPORARY = 0
    ARRAY = 3
    IMMEDIATE_32 = 4
    IMMEDIATE_64 = 5
    CONSTANT = 8
    IMMEDIATE_CONSTANT = 9
    NULL = 13
    BUFFER = 30
    GROUP_MEMORY = 31
    THREAD_ID = 32
    GROUP_ID = 33
    THREAD_ID_IN_GROUP = 34
    FLAT_THREAD_ID_IN_GROUP = 36


@dataclass
class Operand:
    kind: Kind
    mask: list[int]  # the components that are written
    swizzle: list[int]  # the component that each of four positions reads
    indices: list[tuple[int, "Operand | None"]]  # each is a number, perhaps plus a register
    words: list[int]  # of an immediate
    negated: bool
    absolute: bool

    @property
    def number(self) -> int:
        return self.indices[0][0]


@dataclass
class Instruction:
    name: str
    token: int
    operands: list[Operand]
    words: list[int]  # what follows a declaration's operand

    def has_flag(self, bit: int) -> bool:
        return bool(self.token >> bit & 1)


def decode(code: bytes) -> Iterator[Instruction]:
    """The instructions of a SHEX part, which starts with its version and its length."""
    words = struct.unpack(f"<{len(code) // 4}I", code)
    at, end = 2, words[1]
    while at < end:
        token = words[at]
        name = NAMES.get(token & 0x7FF)
        if name is None:
            raise NotImplementedError(f"DXBC instruction {token & 0x7FF}")
        length = words[at + 1] if name == "customdata" else token >> 24 & 0x7F
        yield _instruction(name, token, deque(words[at + 1 : at + length]))
        at += length


def _instruction(name: str, token: int, rest: deque[int]) -> Instruction:
    operands = []
    extension = token
    while extension & _EXTENDED:  # these repeat what the declarations say
        extension = rest.popleft()
    if name.startswith(_DECLARE_AN_OPERAND):
        operands.append(_operand(rest))
    elif not name.startswith(("dcl_", "customdata")):
        while rest:
            operands.append(_operand(rest))
    return Instruction(name, token, operands, list(rest))


def _operand(rest: deque[int]) -> Operand:
    token = extension = rest.popleft()
    modifier = 0
    while extension & _EXTENDED:  # a minimum precision is ignored, since 32 bits meet any
        extension = rest.popleft()
        modifier |= extension >> 6 & 3
    kind, is_vector = Kind(token >> 12 & 0xFF), token & 3 == 2
    mask, swizzle = _components(token) if is_vector else ([0] * (token & 1), [0] * 4)
    words = []
    if kind in (Kind.IMMEDIATE_32, Kind.IMMEDIATE_64):
        count = 4 if is_vector else 2 if kind == Kind.IMMEDIATE_64 else 1
        words, swizzle = [rest.popleft() for _ in range(count)], [k % count for k in range(4)]
    indices = [_index(token >> 22 + 3 * k & 7, rest) for k in range(token >> 20 & 3)]
    return Operand(kind, mask, swizzle, indices, words, bool(modifier & 1), bool(modifier & 2))


def _components(token: int) -> tuple[list[int], list[int]]:
    """A vector operand has a mask, a swizzle, or one component."""
    mode, bits = token >> 2 & 3, token >> 4 & 0xFF
    if mode == 0:
        return [k for k in range(4) if bits >> k & 1], [0, 1, 2, 3]
    return [], [bits >> 2 * k & 3 for k in range(4)] if mode == 1 else [bits & 3] * 4


def _index(form: int, rest: deque[int]) -> tuple[int, Operand | None]:
    """Form 0 is a number, 2 a register, and 3 their sum."""
    if form not in (0, 2, 3):
        raise NotImplementedError("a 64-bit index")
    number = 0 if form == 2 else rest.popleft()
    return number, _operand(rest) if form else None
