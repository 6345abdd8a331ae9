"""A program that calls a model, or a function under `jit`, sees the same with recording on as with it off."""

import pytest

import keras_dml
from keras_dml.jit import cache, policy
from tests.jit.random_programs import Program, difference

pytestmark = [pytest.mark.keras, pytest.mark.filterwarnings("ignore::UserWarning")]
BLOCK = 20


@pytest.mark.parametrize("block", [0, 1, 2, *(pytest.param(x, marks=pytest.mark.full) for x in range(3, 150))])
def test_random_programs(block, device, monkeypatch):
    monkeypatch.setattr(cache, "_HOT", 1)
    replayed = 0
    for program in map(Program, range(block * BLOCK, (block + 1) * BLOCK)):
        monkeypatch.setenv(policy.VARIABLE, "off")
        expected = program.run(device)
        monkeypatch.setenv(policy.VARIABLE, "auto")
        with keras_dml.track() as report:
            found = difference(program.run(device), expected)
        assert found is None, f"{program}\n{found}"
        replayed += bool(report.executors)
    assert replayed
