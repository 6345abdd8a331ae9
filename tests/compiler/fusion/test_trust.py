"""When a step is fused, and what happens if a driver refuses a shader or gets it wrong."""

import warnings
from pathlib import Path

import pytest
import torch

from keras_dml import caches, reporting
from keras_dml.compiler.passes.fusion import versions
from keras_dml.d3d12 import Refused
from keras_dml.executors import plan_cache, tiered
from keras_dml.executors.command_list import programs
from keras_dml.executors.tiers import COMMAND_LIST, FUSED_LIST, PYTHON
from keras_dml.executors.validation import self_test, trial
from keras_dml.kernels.codegen.formulas import FORMULAS
from keras_dml.kernels.ir.nodes import Op
from tests.compiler.fusion.comparing import check
from tests.compiler.steps import Trainer, assert_like_the_cpu


@pytest.fixture(autouse=True)
def as_for_users(monkeypatch, tmp_path, device):
    """With a cache of its own, since some of these shaders are wrong."""
    self_test.require(device, COMMAND_LIST)
    self_test.require(device, FUSED_LIST)
    monkeypatch.delenv(tiered.VARIABLE, raising=False)
    monkeypatch.setenv(caches.VARIABLE, str(tmp_path))
    monkeypatch.setattr(reporting, "_warned", set())
    monkeypatch.setattr(programs, "_made", {})
    monkeypatch.setattr(tiered, "_OFTEN", 3)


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
    monkeypatch.setattr(programs, "generate", lambda program: bytes(64))
    return "the driver refused (CreateComputePipelineState failed"


def failed_self_test(monkeypatch, device):
    monkeypatch.setitem(self_test._faults, (device, FUSED_LIST.name), "their self-test failed")
    return "self-test failed"


@pytest.mark.parametrize("fault", [wrong_numbers, refused_shader, failed_self_test])
def test_it_steps_down_to_the_plain_list_and_says_so_once(fault, device, monkeypatch):
    reason = fault(monkeypatch, device)
    names, (message,) = train(device)
    assert set(names) == {"command list"} and "without fused kernels" in message and reason in message


def test_one_spoilt_trial_is_forgiven(device, monkeypatch):
    run, verdicts = trial.run, iter([False, True])

    def unlucky(*args, rounds, referee):
        with monkeypatch.context() as patch:
            if rounds and not next(verdicts):
                patch.setattr(trial, "_agree", lambda *_: False)
            return run(*args, rounds=rounds, referee=referee)

    monkeypatch.setattr(trial, "run", unlucky)
    assert train(device, 5) == (["command list"] * 3 + ["fused list"] * 2, [])


def test_a_step_that_magnifies_rounding_passes_its_trial(device):
    """Its second result is the rounding error of a sum, as the gradient of a bias before a batch norm is."""
    weight = torch.randn(4099, generator=torch.Generator().manual_seed(0)).to(device)
    before = weight.cpu()
    attempt = self_test.record(lambda x: [y := x[0] * weight, (y - y.mean()).sum()], [weight * 2], [])
    reference, candidate, inputs = PYTHON.build(attempt.graph), FUSED_LIST.build(attempt.graph), [weight + 1]
    with pytest.raises(trial.Differs):
        trial.run(attempt.graph, inputs, candidate, reference)
    trial.run(attempt.graph, inputs, candidate, reference, rounds=True)
    assert torch.equal(weight.cpu(), before) and torch.equal(inputs[0].cpu(), before + 1)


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
    work, generate, run = [], programs.generate, trial.run
    monkeypatch.setattr(programs, "generate", lambda program: work.append("shader") or generate(program))
    monkeypatch.setattr(trial, "run", lambda *args, **options: work.append("trial") or run(*args, **options))

    def as_a_new_process():
        programs._made.clear()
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


def test_a_long_compile_says_what_it_is_doing(device, monkeypatch, capsys):
    monkeypatch.setattr(programs, "_PATIENCE", -1)
    train(device, 3)
    assert capsys.readouterr().err.count("keras-dml is compiling") == 1
