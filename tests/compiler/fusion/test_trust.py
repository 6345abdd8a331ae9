"""When a step is fused, and what happens if a driver refuses a shader or gets it wrong."""

import collections
import warnings
from pathlib import Path

import pytest
import torch

from keras_dml import caches, reporting
from keras_dml.compiler.passes.fusion import versions
from keras_dml.d3d12 import Refused
from keras_dml.executors import background, plan_cache, tiered
from keras_dml.executors.command_list import programs
from keras_dml.executors.tiers import FUSED_LIST
from keras_dml.executors.validation import self_test, trial
from keras_dml.executors.validation.shader_trial import ShaderTrial
from keras_dml.kernels.codegen import loops
from keras_dml.kernels.codegen.formulas import FORMULAS
from keras_dml.kernels.dxil.builder import Shader
from keras_dml.kernels.ir import emulation
from keras_dml.kernels.ir.nodes import Op
from tests.compiler.fusion.comparing import check, fused
from tests.compiler.steps import Trainer, assert_like_the_cpu, forget_kernels, use_empty_cache, wait_for_lists


@pytest.fixture(autouse=True)
def as_for_users(monkeypatch, tmp_path, device):
    """With a cache of its own, since some of these shaders are wrong."""
    use_empty_cache(monkeypatch, tmp_path, device)
    monkeypatch.setattr(reporting, "_warned", set())
    forget_kernels(monkeypatch)
    wait_for_lists(monkeypatch)
    monkeypatch.setattr(tiered, "_OFTEN", 3)


def loops_of(graph):
    return [loop for x in graph.instructions if x.name.startswith("fused") for loop in x.op.program.loops]


def train(device, steps=7):
    """As the CPU does. Gives the executor of each step, and the warnings."""
    names = []

    def history(device):
        trainer, losses = Trainer(device).record(executor=tiered.compile), []
        for _ in range(steps):
            losses.append(trainer())
            names.extend([trainer.run.executable.name] if device != "cpu" else [])
        return [*losses, *trainer.weights, trainer.weights[0].grad]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_like_the_cpu(history, device)
    return names, [str(each.message) for each in caught]


def test_a_small_step_is_fused_once_it_has_run_often(device):
    assert train(device, 4) == (["command list"] * 2 + ["fused list"] * 2, [])


def test_a_large_step_is_fused_at_once(device, monkeypatch):
    monkeypatch.setattr(tiered, "_MUCH", 1000)
    assert train(device, 1) == (["fused list"], [])


def wrong_numbers(monkeypatch, device):
    monkeypatch.setitem(FORMULAS, Op.TANH, FORMULAS[Op.SIGMOID])
    return "other numbers"


def refused_shader(monkeypatch, device):
    monkeypatch.setattr(programs, "_pipelines", collections.OrderedDict())
    monkeypatch.setattr(Shader, "finish", lambda shader: bytes(64))
    return "the driver refused (CreateComputePipelineState failed"


def failed_self_test(monkeypatch, device):
    monkeypatch.setitem(self_test._faults, (device, FUSED_LIST.name), "their self-test failed")
    return "self-test failed"


@pytest.mark.parametrize("fault", [wrong_numbers, refused_shader, failed_self_test])
def test_it_steps_down_to_the_plain_list_and_says_so_once(fault, device, monkeypatch):
    reason = fault(monkeypatch, device)
    names, (message,) = train(device)
    assert set(names) == {"command list"} and "without fused kernels" in message and reason in message


def test_one_spoilt_trial_of_a_shader_is_forgiven(device, monkeypatch):
    passes = ShaderTrial.passes
    monkeypatch.setattr(ShaderTrial, "passes", lambda self: passes(self) and self._seed > 0)
    assert train(device, 4) == (["command list"] * 2 + ["fused list"] * 2, [])


def test_a_kernel_that_magnifies_rounding_passes_its_trial(device, monkeypatch):
    """Its result is what two nearly equal numbers differ by."""
    graph = fused(lambda x: [x.exp().log() - x], [torch.ones(300).to(device)]).executable.graph
    with monkeypatch.context() as patch, pytest.raises(trial.Differs):
        patch.setattr(emulation, "_ERRORS", {})
        background.finish(trial.run(graph))
    background.finish(trial.run(graph))


@pytest.mark.parametrize("spoilt", [0, 4098], ids=["first", "last"])
def test_a_kernel_that_is_wrong_only_at_an_end_is_caught(spoilt, device, monkeypatch):
    def store(self, view, place, x, original=loops._LoopWriter.store):
        original(self, view, place, x.where(place.op("ne", spoilt), 7))

    monkeypatch.setattr(loops._LoopWriter, "store", store)
    with pytest.raises(trial.Differs):
        fused(lambda x: [x.tanh()], [torch.ones(4099).to(device)], is_tried=True)


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        (Op.MAXIMUM, lambda a, b: FORMULAS[Op.WHERE](FORMULAS[Op.ISNAN](a), a.constant(0), a.op("max", b))),
        (Op.ROUND_TO_HALF, lambda x: x.where(x.op("abs").op("lt", 65520) | x.op("ne", x), 65504)),
    ],
)
def test_the_self_test_notices_a_driver_that_loses_nan_or_infinity(name, formula, device, monkeypatch):
    monkeypatch.setitem(FORMULAS, name, formula)
    with pytest.raises(Refused, match="wrong numbers"):
        self_test.examine(device, FUSED_LIST)


def test_a_second_run_generates_and_tries_nothing_unless_the_cache_is_damaged(device, monkeypatch):
    monkeypatch.setenv(tiered.VARIABLE, " Fused ")
    work, generate, passes = [], programs.generate, ShaderTrial.passes
    monkeypatch.setattr(programs, "generate", lambda program: work.append("shader") or generate(program))
    monkeypatch.setattr(ShaderTrial, "passes", lambda self: work.append("trial") or passes(self))

    def as_a_new_process():
        forget_kernels(monkeypatch)
        monkeypatch.setattr(programs, "_pipelines", collections.OrderedDict())
        work.clear()
        assert train(device, 2) == (["fused list"] * 2, [])
        return sorted(set(work))

    assert [as_a_new_process(), as_a_new_process()] == [["shader", "trial"], []]
    for file in filter(Path.is_file, caches.folder().glob("*/*")):
        file.write_bytes(file.read_bytes()[:-3])
    assert as_a_new_process() == ["shader", "trial"]


def test_a_long_graph_is_fused_once_unless_its_constants_differ(device, monkeypatch):
    runs, fuse = [], versions.trace
    monkeypatch.setattr(plan_cache, "_LONG", 0)
    monkeypatch.setattr(versions, "trace", lambda *args, **options: runs.append(1) or fuse(*args, **options))

    def text(factor):
        weight = (torch.arange(6.0) + len(runs)).to(device) * factor
        recording = check(lambda x: [(x * weight * factor).softmax(0).cumsum(0)], torch.ones(6).to(device))
        return str(recording.executable.graph)

    assert text(0.25) == text(0.25) != text(0.5) and len(runs) == 2


def test_a_sum_that_is_stored_for_elements_that_are_never_used_passes_its_trial(device):
    """Of two sums with different plans, one is made first, for all of the result. Half of that is junk."""

    def joined(x):
        return [torch.cat([x.view(32, 200).sum(1), x[:384].view(12, 32).sum(0)])]

    graph = fused(joined, [torch.ones(6400).to(device)], is_tried=True).executable.graph
    assert any(Op.WITHIN in (ops := {x.op for x in loop.nodes}) and Op.INSIDE not in ops for loop in loops_of(graph))
