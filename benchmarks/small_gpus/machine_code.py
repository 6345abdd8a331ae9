"""Reads a driver's machine code, and counts what one thread executes."""

import collections
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import drivers
from gpus import Gpu

from keras_dml.kernels.codegen.loops import generate
from keras_dml.kernels.dxil.builder import Size
from keras_dml.kernels.ir.program import THREADS, Matmul, Program

# The keys are "slots" of arithmetic, "sums" (multiply-adds), "divisions" by constants, bytes of "shared" memory,
# "loads", "stores", "spills" and "barriers".
Counts = collections.defaultdict[str, float]
_SLOW = re.compile(r"v_mul_(lo|hi)_[iu]32|v_mad_[iu]64|v_(rcp|rsq|sqrt|exp|log|sin|cos)_")  # At a quarter of the rate.
_INTEL = re.compile(r"(?:\(\S+\))?\s*([a-z][\w.]*) \((\d+)")
_JUMP = re.compile(r"(?:s_c?branch\w*|while \(\d+\))\s+(\w+)")


class Compiled(NamedTuple):
    """What a driver has made of a program."""

    registers: int
    spilled: int
    groups: float  # Those that one unit holds at a time.
    width: int  # Of a wave.
    counts: Counts  # What one thread executes.
    loop: Counts  # The same for one slice of a matmul. It is empty for other kernels.


@functools.cache
def _shader(program: Program) -> tuple[bytes, list[int]]:
    shader = generate(program)
    return shader.digest(), shader.turns


@functools.cache
def compiled(program: Program, gpu: Gpu) -> Compiled:
    digest, turns = _shader(program)
    text = drivers.listing(program, digest, gpu)
    given = {name: int(value) for name, value in re.findall(r"^= (.*): (\d+)$", text, re.M)}
    width = given["Max dispatch width"] if gpu.is_intel else gpu.wave or 64
    code, loops = _parse(text, gpu, width)
    weights = [1 / len(program.loops)] * len(code)  # A group takes only one of a kernel's loops.
    if isinstance(matmul := program.loops[0], Matmul):
        loop = _weigh_matmul(matmul, code, loops, weights)
    else:
        loop = _added(code, weights, ())
        _weigh(turns, loops, weights)
    counts = _added(code, weights, range(len(code)))
    if gpu.is_intel:
        groups = min(gpu.lanes // 8 * 7 * width // THREADS, 65536 // max(given["Workgroup Memory Size"], 1))
        return Compiled(given["Max live registers"], given["Spills"], groups, width, counts, loop)
    waves = given["Subgroups per SIMD"] * (2 if gpu.wave == 32 else 4)
    return Compiled(given["VGPRs"], given["Spilled VGPRs"], waves * width / THREADS, width, counts, loop)


def _repeat(weights: list[float], where: range, turns: float) -> None:
    for at in where:
        weights[at] *= turns


def _weigh(turns: Sequence[int], loops: Sequence[range], weights: list[float]) -> None:
    """Give each loop its turns. A driver keeps those whose number it does not know, in their order."""
    unknown = [x for x in turns if isinstance(x, Size)]
    own = unknown if len(unknown) == len(loops) else [max(turns, default=1)] * len(loops)
    for where, count in zip(sorted(loops, key=lambda x: x.start), own, strict=True):
        _repeat(weights, where, count)


def _weigh_matmul(matmul: Matmul, code: Sequence[Mapping], loops: Sequence[range], weights: list[float]) -> Counts:
    """Give each loop its turns, by what it holds, as a driver may have unrolled some. The result is for one slice."""
    tile = matmul.tile
    with_barriers = sorted((x for x in loops if _added(code, weights, x)["barriers"]), key=lambda x: x.start)
    slices, *redone = with_barriers or [range(0)]
    for where in redone:  # That is the loop in float32 of a packed matmul, which is taken not to overflow.
        _repeat(weights, where, 0)
    sums = tile.rows * tile.columns // THREADS * tile.depth
    for where in (x for x in loops if x is not slices):
        own = _added(code, weights, where)
        if own["stores"]:
            _repeat(weights, where, tile.rows * tile.across // THREADS)
        elif own["sums"]:  # It does those of a slice's multiply-adds that have not been peeled off before it.
            before = range(slices.start, where.start)
            peeled = _added(code, weights, before)["sums"] // own["sums"]
            _repeat(weights, where, max(sums / own["sums"] - peeled, 0))
    found = _added(code, weights, slices)
    _repeat(weights, slices, -(-matmul.sizes.k // tile.depth))
    return found


def _added(code: Sequence[Mapping], weights: Sequence[float], where: Iterable[int]) -> Counts:
    total: Counts = collections.defaultdict(float)
    for at in where:
        for name, count in code[at].items():
            total[name] += count * weights[at]
    return total


@functools.lru_cache(64)
def _parse(text: str, gpu: Gpu, width: int) -> tuple[list[Mapping[str, float]], list[range]]:
    """The counts of each instruction, and the loops as ranges of instructions, inner ones first."""
    code: list[Mapping[str, float]] = []
    labels = {}
    loops = {}
    for line in text.splitlines():
        if label := re.fullmatch(r"(\w+):", line.strip()):
            labels[label[1]] = len(code)
        elif line.strip() and not line.startswith("= "):
            code.append(_intel(line, width) if gpu.is_intel else _amd(line))
            if (jump := _JUMP.search(line)) and jump[1] in labels:
                loops[labels[jump[1]]] = range(labels[jump[1]], len(code))
    return code, sorted(loops.values(), key=len)


def _amd(line: str) -> Mapping[str, float]:
    name = line.split()[0]
    if name.startswith("v_"):
        sums = bool(re.match(r"v_(pk_)?(mac|mad|fma|fmac)(_mix|_legacy)?_f(16|32)", name)) * (1 + ("_pk_" in name))
        return {"slots": 4 if _SLOW.match(name) else 1, "sums": sums, "divisions": "mul_hi" in name}
    if found := re.match(r"ds_(?:read|write|load|store)(2|_2addr)?\w*_[bu](\d+)", name):
        return {"shared": max(int(found[2]) // 8, 4) * (2 if found[1] else 1)}
    if found := re.match(r"buffer_(load|store)_", name):
        return {f"{found[1]}s": 1}
    return {"barriers": name == "s_barrier", "spills": name.startswith("scratch_")}


def _intel(line: str, width: int) -> Mapping[str, float]:
    if not (found := _INTEL.match(line)) or found[1].startswith("sync"):
        return {}
    name = found[1]
    share = max(int(found[2]), 8) / width
    if not name.startswith("send"):
        is_sum = name == "mad" and (":f" in line or ":hf" in line)
        is_packed = int(found[2]) > 8 and set(re.findall(r":(\w+)", line)) == {"hf"} and "<2>" not in line
        slots = share * (4 if name.startswith("math") else 0.5 if is_packed else 1)
        return {"slots": slots, "sums": share * is_sum, "divisions": name == "mach"}
    if not (message := re.search(r"typed_(read|write):(\w+)", line)):
        return {"barriers": "barrier" in line, "spills": "scratch" in line or "block" in line}
    if "bti(254)" in line:
        return {"shared": 4 * len(message[2]) * share}
    return {"loads" if message[1] == "read" else "stores": share}
