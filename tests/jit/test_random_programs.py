"""A program that calls a model, or a function under `jit` or `torch.compile`, sees the same if it is replayed."""

import pytest
import torch

import keras_dml
from keras_dml.jit import cache, policy
from tests.jit.random_programs import Program, difference

pytestmark = [pytest.mark.keras, pytest.mark.filterwarnings("ignore::UserWarning")]
BLOCK = 20


@pytest.mark.parametrize("block", [0, 1, 2, *(pytest.param(x, marks=pytest.mark.full) for x in range(3, 150))])
def test_random_programs(block, device, monkeypatch):
    compare(block, monkeypatch, lambda program: program.run(device))


COMPILED = {
    "plain": lambda program, device: program.run(device, torch.compile),
    "inferring": lambda program, device: program.run(device, lambda x: torch.inference_mode()(torch.compile(x))),
    "all inferring": lambda program, device: torch.inference_mode()(program.run)(device, torch.compile),
}


@pytest.mark.parametrize("how", COMPILED)
@pytest.mark.parametrize("block", [0, *(pytest.param(x, marks=pytest.mark.full) for x in range(1, 20))])
def test_random_compiled_programs(block, how, device, monkeypatch):
    compare(block, monkeypatch, lambda program: COMPILED[how](program, device))


def compare(block, monkeypatch, run):
    monkeypatch.setattr(cache, "_HOT", 1)
    replayed = 0
    for program in map(Program, range(block * BLOCK, (block + 1) * BLOCK)):
        monkeypatch.setenv(policy.VARIABLE, "off")
        expected = run(program)
        monkeypatch.setenv(policy.VARIABLE, "auto")
        with keras_dml.track() as report:
            found = difference(run(program), expected)
        assert found is None, f"{program}\n{found}"
        replayed += bool(report.executors)
    assert replayed
