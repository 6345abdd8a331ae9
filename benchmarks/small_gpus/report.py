"""Compiles a benchmark model's step for GPUs that are not there, and models its time. No kernel runs.

    python benchmarks/small_gpus/report.py resnet50 bert --gpus vega8 xe --kernels

Each matmul gets the tile that the model finds fastest. docs/development/small-gpus.md has the method.
"""

import argparse
import collections
import contextlib
import io
import os
from collections.abc import Sequence
from typing import NamedTuple
from unittest import mock

import drivers
import roofline
from gpus import GPUS, Gpu
from machine_code import compiled

import keras_dml
from keras_dml import engines, software
from keras_dml.cli.bench import models
from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.compiler.passes import eliminate_dead_code
from keras_dml.compiler.passes.fusion import binding
from keras_dml.compiler.passes.fusion.matmuls import Candidate, MatmulSite
from keras_dml.engines import targets
from keras_dml.engines.base import Target
from keras_dml.executors import autotune, plan_cache, tiered
from keras_dml.executors.tiers import FUSED_LIST
from keras_dml.kernels.ir.program import FusedKernel
from keras_dml.primitives import movement


class _Recorded(BaseException):
    """Ends a model's loop at its first graph. An `Exception` would only make the step run eagerly."""


def record(name: str, size: str) -> Graph:
    """A step of one of the benchmark's models."""
    work = models.build(name, models.SIZES[size]).first(3)

    def stop(graph: Graph, *_: object) -> None:
        raise _Recorded(graph)

    try:
        with mock.patch.object(tiered, "compile", stop), contextlib.redirect_stdout(io.StringIO()):
            models.LOOPS[name](work)
    except _Recorded as recorded:
        return eliminate_dead_code(recorded.args[0])
    raise SystemExit(f"No step of {name} was recorded.")


class Step(NamedTuple):
    """The kernels of a step on one GPU."""

    matmuls: list[Instruction]  # With those that add the parts of a split one.
    others: list[Instruction]
    multiplications: int  # The matmuls', without what padding k adds.
    roof: float  # The least seconds that any kernels could take for the matmuls.
    offered: list[Instruction]  # The first kernel of every candidate, chosen or not.


def _seconds(each: Instruction, gpu: Gpu) -> float:
    return max(roofline.limits(each, gpu).values())


def lower(graph: Graph, gpu: Gpu, target: Target) -> Step:
    """Fuse a step as on a GPU, with the model in place of autotuning."""
    chosen: list[tuple[Candidate, list[Instruction]]] = []
    offered: list[Instruction] = []

    def choose(site: MatmulSite) -> Candidate | None:
        if autotune.is_small(site):
            return site.default
        offers = [(x, binding.kernels(x.instructions(), target)) for x in (*site.candidates, site.packed) if x]
        offered.extend(kernels[0] for _, kernels in offers)
        chosen.append(min(offers, key=lambda offer: sum(_seconds(x, gpu) for x in offer[1])))
        return chosen[-1][0]

    with (
        mock.patch.object(engines.current(), "target", lambda device: target),
        mock.patch.object(plan_cache, "cached", lambda graph, passes, run: run(passes, graph)),
    ):
        lowered = FUSED_LIST.choosing(choose).lower(graph)
    work = [x for x in lowered.instructions if x.op is not movement.empty and not x.is_on_host]
    programs = {x.op.program for _, kernels in chosen for x in kernels}
    matmuls = [x for x in work if isinstance(x.op, FusedKernel) and x.op.program in programs]
    needs = [roofline.needs(binding.matmul_kernel(x.matmul)) for x, _ in chosen]
    others = [x for x in work if x not in matmuls]
    return Step(matmuls, others, sum(x for x, _ in needs), sum(roofline.roof(*x, gpu) for x in needs), offered)


def _spills(each: Instruction, gpu: Gpu) -> bool:
    return isinstance(each.op, FusedKernel) and compiled(each.op.program, gpu).spilled > 0


def _share(each: Instruction, gpu: Gpu) -> float:
    """That of multiply-adds in the arithmetic of a matmul's loop."""
    loop = compiled(each.op.program, gpu).loop
    return loop["sums"] / loop["slots"]


def _describe(each: Instruction, gpu: Gpu) -> str:
    made = compiled(each.op.program, gpu)
    limits = roofline.limits(each, gpu)
    text = f"{each.name} of {each.op.program.loops[0].size}" if not (matmul := roofline.matmul_of(each)) else ""
    if matmul:
        text = f"{tuple(matmul.sizes)!s:24} {matmul.tile[:3]!s:14} multiply-adds {_share(each, gpu):4.0%}"
    return (
        f"{text:62} registers {made.registers:3}, spilled {made.spilled:3}, groups {made.groups:4.1f} x{made.width:<2}"
        f" {roofline.needs(each)[1] / 1e6:6.1f} MB {max(limits.values()) * 1e3:6.2f} ms, {max(limits, key=limits.get)}"
    )


def _total(label: str, kernels: Sequence[Instruction], roof: float, gpu: Gpu) -> float:
    """Print and give the seconds of some kernels. DirectML's are taken to be as near to their roof as ours."""
    ours = [x for x in kernels if isinstance(x.op, FusedKernel)]
    causes: collections.Counter[str] = collections.Counter()
    for each in ours:
        cause, seconds = max(roofline.limits(each, gpu).items(), key=lambda x: x[1])
        causes[cause] += seconds
    own, whole = (sum(roofline.roof(*roofline.needs(x), gpu) for x in some) for some in (ours, kernels))
    seconds = causes.total() * whole / own if own else whole
    shares = ", ".join(f"{cause} {time / causes.total():.0%}" for cause, time in causes.most_common())
    print(f"  {label}: {seconds * 1e3:.0f} ms, for a roof of {roof * 1e3:.0f}; bound by {shares}")
    return seconds


def report(name: str, step: Step, gpu: Gpu, lists_kernels: bool) -> None:
    kernels = step.matmuls + step.others
    size = sum(roofline.needs(x)[1] for x in kernels)
    print(f"{name}: {len(kernels)} dispatches, {2 * step.multiplications / 1e9:.0f} GFLOP, {size / 1e9:.1f} GB")
    if lists_kernels:
        ours = sorted((x for x in kernels if isinstance(x.op, FusedKernel)), key=lambda x: -_seconds(x, gpu))
        for text, count in collections.Counter(_describe(x, gpu) for x in ours).items():
            print(f"  {count:3} x {text}")
    roof = sum(roofline.roof(*roofline.needs(x), gpu) for x in step.others)
    seconds = _total("matmuls", step.matmuls, step.roof, gpu) + _total("others", step.others, roof, gpu)
    chosen, offered = (sum(_spills(x, gpu) for x in some) for some in (kernels, step.offered))
    print(f"  spilling: {chosen} of its kernels, and {offered} of the {len(step.offered)} candidates for its matmuls")
    if shares := [_share(x, gpu) for x in step.matmuls if (own := roofline.matmul_of(x)) and own.taps > 1]:
        print(f"  multiply-adds in convolutions' loops: {min(shares):.0%} to {max(shares):.0%}")
    print(f"  modelled step: {(seconds + roofline.DISPATCH * len(kernels)) * 1e3:.0f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", choices=models.MODELS, metavar="MODEL", help="a name from `bench`")
    parser.add_argument("--gpus", nargs="+", choices=GPUS, default=["rx580", "vega8", "xe"])
    parser.add_argument("--policy", default="float32", help="Keras's dtype policy")
    parser.add_argument("--size", choices=models.SIZES, default="full")
    parser.add_argument("--kernels", action="store_true", help="print a line for each, the slowest first")
    parser.add_argument("--large", action="store_true", help="use a large GPU's target, and not each one's own")
    options = parser.parse_args()
    if not (drivers.HOME / "inspect").exists():
        raise SystemExit("Run benchmarks/small_gpus/install first.")
    os.environ.update(KERAS_DML_EXECUTOR="auto", SOFTDML_TILED="0", SOFTDML_MEMORY_MB="32000")
    keras_dml.use_device("software")
    software.skip_kernels(True)
    import keras

    keras.config.set_dtype_policy(options.policy)
    for model in options.models:
        graph = record(model, options.size)
        for name in options.gpus:
            gpu = GPUS[name]
            step = lower(graph, gpu, targets.LARGE if options.large else targets.of(gpu.facts))
            report(f"{model} on {name}", step, gpu, options.kernels)


if __name__ == "__main__":
    main()
