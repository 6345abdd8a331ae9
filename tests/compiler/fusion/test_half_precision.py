"""DirectML may compute a float16 matmul in half precision, where that is faster and accurate."""

import pytest
import torch

from keras_dml import caches
from keras_dml.d3d12 import api
from keras_dml.d3d12.queues import Queue
from keras_dml.executors import autotune
from keras_dml.executors.command_list.executor import CommandList
from keras_dml.executors.validation import made_up
from keras_dml.primitives import linear
from tests.compiler.fusion.comparing import check, names, use_target
from tests.compiler.fusion.test_matmuls import whole


@pytest.fixture
def chosen(device, monkeypatch, tmp_path):
    """Takes the time in half precision, where that of all other kernels is 1. Gives the kernels in use."""
    monkeypatch.setenv(caches.VARIABLE, str(tmp_path))
    monkeypatch.setattr(autotune, "_MANY", 0)
    monkeypatch.setattr(linear, "FEW_TERMS", 0)
    monkeypatch.setattr(Queue, "has_float16", lambda self: True)
    use_target(monkeypatch, has_vendor=True)

    def run(in_half, dtype=torch.float16, shapes=((12, 24), (24, 12))):
        monkeypatch.setattr(
            CommandList, "seconds", lambda self: 1e-3 * (in_half if "in_half" in str(self.graph) else 1)
        )
        given = (whole(device, *shape, dtype=dtype) for shape in shapes)
        return set(names(check(lambda a, b: [a @ b], *given, is_tried=True)))

    return run


def test_it_is_chosen_if_it_is_faster_and_directml_gets_the_flag(chosen, monkeypatch):
    flags, create = set(), Queue.create

    def watched(self, parent, slot, *args, **named):
        if slot is api.Dml.CompileOperator:
            flags.add(args[1] & 1)
        return create(self, parent, slot, *args, **named)

    monkeypatch.setattr(Queue, "create", watched)
    assert "mm_in_half" in chosen(0.5) and 1 in flags
    assert "mm_in_half" in chosen(2)  # From the cache.


def test_it_is_a_candidate_for_a_matrix_and_a_vector_too(chosen):
    assert "mm_in_half" in chosen(0.5, shapes=((1, 64), (64, 64)))


def test_it_is_not_chosen_if_it_is_no_faster_or_for_float32(chosen):
    assert "mm" in chosen(0.97) and "mm" in chosen(0.5, torch.float32)


@pytest.mark.parametrize("lack", ["float16", "vendor"])
def test_it_is_not_offered_where_it_cannot_help(lack, chosen, monkeypatch):
    monkeypatch.setattr(Queue, "has_float16", lambda self: lack != "float16")
    use_target(monkeypatch, has_vendor=lack != "vendor")
    assert "mm" in chosen(0.5)


def test_it_is_not_chosen_if_its_sums_fall_short_by_a_hundredth(chosen, monkeypatch):
    call = CommandList.__call__

    def stagnating(self, inputs):
        results = call(self, inputs)
        first = self.graph.instructions[0]
        if first.name == "mm_in_half":
            made_up.tensor(first.writes[0]).mul_(0.99)
        return results

    monkeypatch.setattr(CommandList, "__call__", stagnating)
    assert "mm" in chosen(0.5)
