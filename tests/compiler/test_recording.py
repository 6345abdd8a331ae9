"""A recording of plain torch code does what the code does, for new inputs, with less work."""

import pytest
import torch

import keras_dml
from keras_dml.compiler.record.recording import record


def compare(device, lower, step, calls=3):
    """Records `step(state, x)` and replays it. Returns the recording and an input."""
    inputs = torch.randn(calls, 4, 6, generator=torch.Generator().manual_seed(0))
    expected_state, state = torch.ones(4, 6), torch.ones(4, 6).to(device)
    expected = [[y.clone() for y in step(expected_state, x.clone())] for x in inputs]
    attempt = record(lambda given: step(state, given[0]), [inputs[0].to(device)], [])
    recording = attempt.finish(lower)
    actual = [[y.cpu() for y in attempt.results], *(recording([x.to(device)]) for x in inputs[1:])]
    torch.testing.assert_close([[y.cpu() for y in each] for each in actual], expected)
    torch.testing.assert_close(state.cpu(), expected_state)
    return recording, inputs[0].to(device)


def copy_before_a_write(state, x):
    old = state.clone()
    state.add_(x)
    return [old * 2]


def same_expression_across_a_write(state, x):
    first = state * 2
    state.mul_(x)
    return [first + state * 2]


def write_through_an_offset_view(state, x):
    state[1:, 2] += x[0, :3]
    return [state.sum(0)]


def constant_that_is_written_to(state, x):
    total = torch.tensor([1.0, 2, 3, 4, 5, 6], device=x.device)
    total += x[0]
    return [total]


def state_as_a_result(state, x):
    state.copy_(state.T.flip(1).T + x)
    return [state, x]


def result_that_reads_its_target(state, x):
    state.copy_(state @ (x.T @ x) * 0.01)
    return [state[:2] + 1]


def widened_integers_outlive_a_write(state, x):
    narrow = (x * 9).int()
    wide = narrow.long()
    narrow += 1
    return [wide.int() + narrow, wide.float()]


def results_that_are_resized(state, x):
    shrunk = torch.mul(x[:2], 3, out=(x + 1).resize_(0))
    return [x.logsumexp(1), shrunk, torch.add(x, state, out=x.new_empty(0))]


def subclasses(state, x):
    class Marked(torch.Tensor):
        pass

    return [(x.detach().as_subclass(Marked) * state.as_subclass(Marked)).as_subclass(torch.Tensor)]


def places_in_buffers_that_held_other_integers(state, x):
    images = x.view(1, 1, 4, 6)
    spare = (images[..., :2, :3].long() * 0 - 5).sum()
    return [*torch.nn.functional.max_pool2d(images, 2, return_indices=True), *x.topk(2), spare]


def memory_that_is_written_in_parts(state, x):
    result = x.new_empty(4, 6)
    result[2:], result[:2] = x[:2], state[2:]
    return [result]


def large_temporaries(state, x):
    big = x.repeat(200, 100)
    other = (big * big).T.contiguous().view(big.shape)
    return [((other + big).tanh() * other + big.round().sum(0)).view(-1, 4, 6)[:3] * state]


@pytest.mark.parametrize(
    "step",
    [
        copy_before_a_write,
        same_expression_across_a_write,
        write_through_an_offset_view,
        constant_that_is_written_to,
        state_as_a_result,
        result_that_reads_its_target,
        widened_integers_outlive_a_write,
        results_that_are_resized,
        subclasses,
        places_in_buffers_that_held_other_integers,
        memory_that_is_written_in_parts,
        large_temporaries,
    ],
)
def test_simplifying_keeps_the_results(device, lower, step):
    compare(device, lower, step)


def test_resizing_state_is_refused(device, lower):
    state = torch.empty(0, device=device)
    attempt = record(lambda given: [torch.neg(given[0], out=state)], [torch.ones(3, device=device)], [])
    assert "resizes" in attempt.finish(lower)


@pytest.mark.unpoisoned
def test_dead_repeated_and_constant_work_is_dropped(device, lower, counters):
    def step(state, x):
        x.exp()
        return [x.clone().sigmoid() * x.sigmoid() + torch.ones(6, device=x.device).exp()]

    recording, x = compare(device, lower, step)
    keras_dml.synchronize()
    before = counters()
    recording([x])[0].cpu()
    expected = {"python": 3, "command list": 5, "fused list": 3}  # A list copies the input and the output.
    assert (counters() - before).dispatches == expected[recording.executable.name]
