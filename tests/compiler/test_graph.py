"""The graph as data: its text, its verifier, and each pass by itself."""

import sys
from pathlib import Path

import pytest
import torch

from keras_dml import compiler
from keras_dml.compiler.graph import Instruction
from keras_dml.compiler.passes import memory_plan, simplify
from keras_dml.compiler.record.recording import record
from keras_dml.compiler.verifier import InvalidGraph, verify
from keras_dml.executors import tiered
from keras_dml.executors.python_replay import PythonReplay
from keras_dml.runtime.native import aten


@pytest.fixture
def graph_of(device):
    state = torch.arange(3.0, device=device)
    return lambda step: record(lambda given: [step(given[0], state)], [torch.ones(2, 3, device=device)], []).graph


def operators(graph):
    return " ".join(each.op.overloadpacket.__name__.strip("_") for each in graph.instructions)


def test_it_prints_as_the_manual_shows(graph_of):
    text = str(graph_of(lambda x, weight: (x * weight).sigmoid()))
    assert f"```text\n{text}\n```" in (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")
    assert "i0:float32[3, 2]@[1, 3]" in str(graph_of(lambda x, _: x.T.contiguous()))


def written(graph, operand):
    first, *rest = graph.instructions
    return graph._replace(instructions=[Instruction(first.op, first.args, {"out": operand}), *rest])


FAULTS = {
    "holds nothing yet": lambda graph: graph._replace(instructions=graph.instructions[::-1]),
    "past the end": lambda graph: written(graph, graph.instructions[0].writes[0]._replace(strides=(4, 1))),
    "writes to a constant": lambda graph: written(graph, graph.instructions[-1].reads[-1]),
    "is no primitive": lambda graph: graph._replace(instructions=[Instruction(aten.hypot.out, (), {})]),
    "returns a buffer that exists": lambda graph: graph._replace(
        instructions=[Instruction(aten.isnan.default, tuple(graph.inputs), {}, tuple(graph.inputs))]
    ),
    "an output": lambda graph: graph._replace(instructions=graph.instructions[:1]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_verifier(fault, graph_of, device):
    torch.ones(2, device=device) * 7  # So that the constant is on the device already.
    graph = verify(graph_of(lambda x, _: x.exp() * 7))
    with pytest.raises(InvalidGraph, match=fault):
        verify(FAULTS[fault](graph))


def test_a_step_whose_graph_is_invalid_is_refused(device, monkeypatch):
    monkeypatch.setattr(compiler, "PASSES", [FAULTS["holds nothing yet"]])
    attempt = record(lambda given: [given[0].exp().sigmoid()], [torch.ones(2, device=device)], [])
    assert "holds nothing yet" in attempt.finish(tiered.compile)


@pytest.mark.parametrize(
    ("rewrite", "step", "before", "after"),
    [
        (simplify.drop_dead, lambda x, s: [x.exp(), x.sigmoid()][1], "exp sigmoid", "sigmoid"),
        (simplify.drop_dead, lambda x, s: [s.add_(s), x.sigmoid()][1], "add sigmoid", "add sigmoid"),
        (simplify.drop_copies, lambda x, s: x.clone().exp(), "copy_from exp", "exp"),
        (simplify.drop_copies, lambda x, s: s.clone() * s.add_(s), "copy_from add mul", "copy_from add mul"),
        (simplify.fold_constants, lambda x, s: x * torch.ones_like(x).exp(), "copy_from exp mul", "mul"),
        (simplify.fold_constants, lambda x, s: x * s.exp(), "exp mul", "exp mul"),
        (simplify.share_results, lambda x, s: x.exp() * x.exp(), "exp exp mul", "exp mul"),
        (simplify.share_results, lambda x, s: s.exp() * s.add_(s).exp(), "exp add exp mul", "exp add exp mul"),
        (simplify.store_directly, lambda x, s: s.copy_(s.sigmoid()) * x, "sigmoid copy_from mul", "sigmoid mul"),
        (
            simplify.store_directly,
            lambda x, s: s.copy_(s.cumsum(0)) * x,
            "cumsum copy_from mul",
            "cumsum copy_from mul",
        ),
    ],
)
def test_a_pass(rewrite, step, before, after, graph_of):
    graph_of(step)  # Uploads the constants.
    graph = graph_of(step)
    text = str(graph)
    assert (operators(graph), operators(verify(rewrite(graph)))) == (before, after)
    assert str(graph) == text


@pytest.mark.unpoisoned
@pytest.mark.parametrize(("kept_bytes", "roles"), [(1 << 20, "kkkkt"), (0, "ttttt")])
def test_the_memory_plan_reuses_what_is_dead(kept_bytes, roles, graph_of, monkeypatch):
    monkeypatch.setattr(memory_plan, "_SMALL", kept_bytes)
    graph = graph_of(lambda x, _: x.exp().sigmoid().exp().sigmoid().exp())
    text, targets = str(graph), [each.writes[0].buffer for each in verify(memory_plan.plan_memory(graph)).instructions]
    assert "".join(each.role.value for each in targets) == roles and len(set(targets)) == (3 if kept_bytes else 1)
    assert str(graph) == text


def test_in_the_tests_a_temporary_starts_as_poison(graph_of, device):
    def half_written(x, _):
        result = x.new_empty(2, 3)
        result[0] = x[0].exp()
        return result * x

    (result,) = tiered.compile(graph_of(half_written), PythonReplay)([torch.ones(2, 3, device=device)])
    assert result.isnan().tolist() == [[False] * 3, [True] * 3]


@pytest.mark.unpoisoned
def test_the_work_of_recording_grows_in_step_with_the_graph(device):
    def lines_run(depth):
        weights, count = [torch.ones(2, device=device) for _ in range(depth)], 0

        def step(given):
            copies = [weight.clone() for weight in weights]
            for weight, copy in zip(weights, copies, strict=True):
                weight.add_(torch.add(copy, given[0], out=copy.new_empty(0)))
            return [weight.clone().exp() for weight in weights]

        def trace(frame, event, argument):
            nonlocal count
            count += 1
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            assert not isinstance(record(step, [torch.ones(2, device=device)], []).finish(tiered.compile), str)
        finally:
            sys.settrace(before)
        return count

    lines_run(2)
    assert lines_run(300) < 10.2 * lines_run(30)
