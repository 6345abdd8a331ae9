"""The graph as data: its text, its verifier, and each pass by itself."""

import sys
from pathlib import Path

import pytest
import torch

from keras_dml.compiler import evaluation
from keras_dml.compiler.graph import Instruction
from keras_dml.compiler.passes import expand, simplify
from keras_dml.compiler.record.recording import record
from keras_dml.compiler.verifier import InvalidGraph, verify
from keras_dml.executors import tiered
from keras_dml.executors.tiers import COMMAND_LIST, FUSED_LIST, PYTHON
from keras_dml.ops import normalization
from keras_dml.primitives import pointwise


@pytest.fixture
def graph_of(device):
    state = torch.arange(3.0, device=device)
    return lambda step: record(lambda given: [step(given[0], state)], [torch.ones(2, 3, device=device)], []).graph


def operators(graph):
    return " ".join(each.name for each in graph.instructions)


def test_each_stage_prints_as_the_manual_shows(device):
    x = torch.ones(3, 4, device=device)

    def step(given):
        return [(given[0][1:] - given[0].new_ones(()).sqrt()).relu().cumsum(1)]

    graph = record(step, [x], []).graph
    page = (Path(__file__).parents[2] / "docs/development/compiler.md").read_text(encoding="utf-8")
    plain, fused = (dict(tier.stages(graph)) for tier in (COMMAND_LIST, FUSED_LIST))
    for each in (
        graph,
        plain["expand"],
        plain["send_early"],
        fused["fuse"],
        fused["batch_kernels"],
    ):
        assert f"```text\n{each}\n```" in page, f"\n{each}"


def test_strides_and_offsets_are_printed(graph_of):
    assert "i0:float32[3, 2]@[1, 3]" in str(graph_of(lambda x, _: x.T.contiguous()))
    assert "strided_copy(i0:float32[2]@[3]+1)" in str(graph_of(lambda x, _: x[:, 1].exp()))


def test_the_stages_are_logged(graph_of, caplog):
    with caplog.at_level("DEBUG", "keras_dml.executors.tiers"):
        FUSED_LIST.lower(graph_of(lambda x, _: x.relu()))
    assert [each.split(":")[0] for each in caplog.messages[1:]] == [
        f"after {each.__name__}" for each in (*FUSED_LIST.passes, *FUSED_LIST.fusion)
    ]


def convolution_gradients(x, _):
    image, weight = x.view(1, 1, 2, 3), x.view(3, 1, 1, 2)
    grads = torch.ops.aten.convolution_backward(
        image.expand(1, 3, 2, 3)[..., :2], image, weight, None, [1], [0], [1], False, [0], 1, [True, True, False]
    )
    return grads[0] * grads[1][:1, :, :, :1]


def written_at_an_offset(x, _):
    result = x.exp()
    result[1] = x[0]
    return result


@pytest.mark.parametrize(
    ("step", "meant", "in_directml"),
    [
        (lambda x, _: x.relu(), "relu", "div maximum"),
        (lambda x, s: x - s, "sub", "mul add"),
        (lambda x, _: x[..., None] @ x[:, None], "bmm", "convolution"),
        (lambda x, s: normalization.affine(x, 1, s, s, s), "multiply_add", "batch_norm"),
        (lambda x, _: x.bool(), "cast", "eq logical_not"),
        (lambda x, _: x[1].exp(), "strided_copy exp", "index_select exp"),
        (written_at_an_offset, "exp copy strided_copy", "exp copy copy add scatter copy"),
        (convolution_gradients, "convolution_input_gradient convolution_weight_gradient mul", None),
    ],
)
def test_the_graph_says_what_is_meant(step, meant, in_directml, graph_of):
    graph = verify(graph_of(step))
    lowered = verify(expand(graph))
    assert operators(graph) == meant and operators(lowered) == (in_directml or operators(lowered))
    assert all(each.op.directml for each in lowered.instructions)


def test_a_primitive_whose_parts_change_state_is_recorded_as_its_parts(graph_of):
    graph = graph_of(lambda x, s: [s[1:].copy_(x[0, :2]), x.exp()][1])
    assert operators(graph) == "copy copy add scatter copy exp"


def written(graph, operand):
    first, *rest = graph.instructions
    return graph._replace(instructions=[Instruction(first.op, first.args, (operand,)), *rest])


FAULTS = {
    "holds nothing yet": lambda graph: graph._replace(instructions=graph.instructions[::-1]),
    "past the end": lambda graph: written(graph, graph.instructions[0].writes[0]._replace(strides=(4, 1))),
    "writes to a constant": lambda graph: written(graph, graph.instructions[-1].reads[-1]),
    "an offset": lambda graph: written(graph, graph.instructions[0].writes[0]._replace(shape=(1, 3), offset=3)),
    "returns a buffer that exists": lambda graph: graph._replace(
        instructions=[Instruction(pointwise.isnan, tuple(graph.inputs), tuple(graph.inputs))]
    ),
    "an output": lambda graph: graph._replace(instructions=graph.instructions[:1]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_verifier(fault, graph_of):
    graph = verify(graph_of(lambda x, _: x.exp() * 7))
    with pytest.raises(InvalidGraph, match=fault):
        verify(FAULTS[fault](graph))


def test_a_step_whose_graph_is_invalid_is_refused(device):
    attempt = record(lambda given: [given[0].exp().sigmoid()], [torch.ones(2, device=device)], [])
    attempt.graph = attempt.graph._replace(inputs=[])
    assert "holds nothing yet" in attempt.finish(tiered.compile)


@pytest.mark.parametrize(
    ("rewrite", "step", "before", "after"),
    [
        (simplify.eliminate_dead_code, lambda x, s: [x.exp(), x.sigmoid()][1], "exp sigmoid", "sigmoid"),
        (simplify.eliminate_dead_code, lambda x, s: [s.add_(s), x.sigmoid()][1], "add sigmoid", "add sigmoid"),
        (simplify.eliminate_copies, lambda x, s: x.clone().exp(), "copy exp", "exp"),
        (simplify.eliminate_copies, lambda x, s: s.clone() * s.add_(s), "copy add mul", "copy add mul"),
        (simplify.fold_constants, lambda x, s: x * torch.ones_like(x).exp(), "copy exp mul", "mul"),
        (simplify.fold_constants, lambda x, s: x * s.exp(), "exp mul", "exp mul"),
        (simplify.cse, lambda x, s: x.exp() * x.exp(), "exp exp mul", "exp mul"),
        (simplify.cse, lambda x, s: s.exp() * s.add_(s).exp(), "exp add exp mul", "exp add exp mul"),
        (simplify.store_directly, lambda x, s: s.copy_(s.sigmoid()) * x, "sigmoid copy mul", "sigmoid mul"),
        (
            simplify.store_directly,
            lambda x, s: s.copy_(s.cumsum(0)) * x,
            "cumsum copy mul",
            "cumsum copy mul",
        ),
    ],
)
def test_a_pass(rewrite, step, before, after, graph_of):
    graph = graph_of(step)
    text = str(graph)
    assert (operators(graph), operators(verify(rewrite(graph)))) == (before, after)
    assert str(graph) == text


@pytest.mark.unpoisoned
def test_the_interpreter_frees_each_temporary_after_its_last_use(graph_of, device, monkeypatch):
    alive, evaluate = [], evaluation.evaluate
    interpreter = PYTHON.build(graph_of(lambda x, _: x.exp().sigmoid().exp().sigmoid()))
    monkeypatch.setattr(evaluation, "evaluate", lambda *args: alive.append(len(args[1])) or evaluate(*args))
    interpreter([torch.ones(2, 3, device=device)])
    assert alive == [1, 2, 2, 2] and interpreter.costs == (4, 2 * 24)


def test_in_the_tests_a_temporary_starts_as_poison(graph_of, device):
    def half_written(x, _):
        result = x.new_empty(2, 3)
        result[0] = x[0].exp()
        return result * x

    (result,) = PYTHON.build(graph_of(half_written))([torch.ones(2, 3, device=device)])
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
            assert not isinstance(record(step, [torch.ones(2, device=device)], []).finish(PYTHON.build), str)
        finally:
            sys.settrace(before)
        return count

    lines_run(2)
    assert lines_run(300) < 10.2 * lines_run(30)
