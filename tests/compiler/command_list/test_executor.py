"""Lists among eager work: order, submissions, what outlives a run, and what does not."""

import copy
import functools
import gc
import io
import itertools
import sys
from pathlib import Path

import pytest
import torch

import keras_dml
from keras_dml.compiler.record.recording import record
from keras_dml.d3d12.queues import Ticket
from keras_dml.engines.base import LOCK
from keras_dml.executors.command_list import schedule
from keras_dml.executors.tiers import COMMAND_LIST
from keras_dml.runtime import native, queues
from tests.compiler.steps import Trainer, assert_like_the_cpu

pytestmark = pytest.mark.unpoisoned


def recorded(step, *inputs):
    return record(step, inputs, []).finish(COMMAND_LIST.build)


def commands_of(recording):
    return recording.executable._placed._turns[0]


def test_eager_work_and_lists_take_turns_with_nothing_read_back(device, lower):
    def history(device):
        trainer, seen = Trainer(device).record(executor=lower), []
        for _ in range(6):
            trainer.weights[0].data.mul_(0.9)
            seen += [trainer() * 2, trainer.weights[1].detach() + 1]
        return seen

    assert_like_the_cpu(history, device)


def test_the_hosts_calls_do_not_grow_with_the_step(device, monkeypatch):
    def calls(depth):
        trainer, counter, original = Trainer(device, depth=depth).record(), itertools.count(), native.execute
        trainer()
        with monkeypatch.context() as patch:
            patch.setattr(native, "execute", lambda *args: (next(counter), original(*args))[1])
            trainer()
        return next(counter)

    assert calls(2) == calls(20) < 8


def test_the_next_step_is_queued_while_this_one_runs(device, counters, monkeypatch):
    """The strict adapter runs a list only once something waits for it or for later work."""
    trainer = Trainer(device).record()
    trainer()
    queue, batch, waits = queues.of(device), trainer.batch(), []
    keras_dml.synchronize()
    trainer.run([batch])
    monkeypatch.setattr(queue, "_completed", lambda done=queue._last.number - 1: done)
    monkeypatch.setattr(
        queue, "wait", lambda ticket, wait=queue.wait: waits.append(queue.has_run(ticket)) or wait(ticket)
    )
    trainer.run([batch])
    trainer.run([batch])
    assert waits == [True, False]


def test_nothing_is_recorded_after_the_second_run_however_the_gpu_lags(device, monkeypatch):
    recording, queue = recorded(lambda given: [given[0] + 1], x := torch.ones(2, device=device)), queues.of(device)
    for _ in range(2):
        recording([x])
        queue.wait(queue._last)
    monkeypatch.setattr(queue, "has_run", lambda ticket: False)
    monkeypatch.setattr(queue, "create", None)
    assert [recording([x])[0].tolist() for _ in range(3)] == [[2, 2]] * 3


def test_independent_kernels_have_no_barrier_between_them(device):
    x = torch.ones(8, device=device)
    recording = recorded(lambda given: [torch.stack([given[0] * factor for factor in range(2, 12)])], x)
    assert recording([x])[0].sum().item() == 8 * 65
    assert [len(group) for group in recording.executable.schedule.barrier_groups()] == [1, 10, 1, 1]


def long_step(inputs):
    return [functools.reduce(lambda x, _: x + 1, range(2600), inputs[0])]


def test_a_long_step_is_several_submissions(device):
    recording = recorded(long_step, x := torch.zeros(2, device=device))
    assert recording([x])[0].tolist() == [2600] * 2 and len(commands_of(recording)._lists) == 2


def test_heavy_kernels_are_submissions_of_their_own():
    heavy, light = (schedule.Launch(None, [], [], None, ("mm", []), side**3) for side in (2048, 64))
    assert [*map(len, schedule.submissions([[light], [light], [heavy], [heavy], [light]]))] == [2, 1, 1, 1]


def test_ctrl_c_at_any_line_leaves_a_whole_step_or_none(device, monkeypatch):
    monkeypatch.setattr(schedule, "SUBMISSION", 0)
    first, last, one = torch.zeros(2, device=device), torch.zeros(2, device=device), torch.ones(2, device=device)
    recording = recorded(lambda given: [last.copy_(first.add_(given[0]).neg().abs())], one)
    recording([one])
    assert len(commands_of(recording)._lists) > 3
    for stop in itertools.count():
        lines = itertools.count()

        def trace(frame, event, argument, lines=lines, stop=stop):
            is_ours = Path(frame.f_code.co_filename).name in ("queues.py", "commands.py", "directml.py")
            if event == "line" and next(lines) == stop:
                raise KeyboardInterrupt
            return trace if is_ours else None

        sys.settrace(trace)
        try:
            recording([one])
            break
        except KeyboardInterrupt:
            assert first.tolist() == last.tolist()
        finally:
            sys.settrace(None)
    assert stop > 30 and first.tolist() == last.tolist()


USES = {
    "kept": lambda grad: grad,
    "view": lambda grad: grad.T[1:],
    "data": lambda grad: grad.data,
    "copy": copy.deepcopy,
    "in place": lambda grad: grad.mul_(2),
    "rebound": lambda grad: setattr(grad, "data", grad * 2) or grad,
    "saved": lambda grad: (
        torch.save(grad, file := io.BytesIO()) or torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    ),
}


@pytest.mark.parametrize("use", USES)
def test_gradients_that_are_kept_stay_as_they_were(use, device):
    def history(device):
        trainer, kept = Trainer(device).record(), []
        for _ in range(3):
            trainer()
            kept.append(USES[use](trainer.weights[0].grad))
        (trainer.weights[1] ** 2).sum().backward()  # It adds to the step's.
        return [*kept, trainer.weights[1].grad]

    assert_like_the_cpu(history, device)


def test_gradients_that_nobody_reads_are_never_copied(device, counters):
    trainer = Trainer(device, depth=10).record()

    def dispatches(read):
        keras_dml.synchronize()
        before = counters()
        trainer().item()
        read(trainer.weights[0].grad)
        return (counters() - before).dispatches

    assert dispatches(id) and dispatches(id) == len(trainer.run.executable.schedule.launches) <= dispatches(repr) - 10


def test_a_step_that_adds_to_gradients_left_by_a_list(device):
    def history(device):
        def step(given):
            (given[0] @ trainer.weights[0]).sum().backward()
            return []

        trainer = Trainer(device).record()
        trainer()
        first = [trainer.batch()]
        run = (
            step(first) or step if device == "cpu" else record(step, first, trainer.weights).finish(COMMAND_LIST.build)
        )
        run([trainer.batch()])
        return [trainer.weights[0].grad]

    assert_like_the_cpu(history, device)


def held(device):
    """Objects of Python, of Direct3D and of DirectML, and the device's bytes."""
    queue = queues.of(device)
    for _ in range(2):
        gc.collect()
        with LOCK, native.raw_mode():
            queue.submit([], Ticket())
        keras_dml.synchronize()
    ours = len(queue._owned) + len(queue._retiring), len(queues.compiler_of(queue)._compiled)
    return len(gc.get_objects()), (*ours, keras_dml.memory_stats()["allocated"])


def test_nothing_leaks_over_5000_steps(device):
    trainer = Trainer(device, depth=1).record()
    batch, marks = trainer.batch(), []
    for steps in (100, 5000):
        for _ in range(steps):
            trainer.run([batch])
        marks.append(held(device))
    assert marks[1][0] - marks[0][0] < 100 and marks[1][1][1:] == marks[0][1][1:]
    assert marks[1][1][0] <= 2 * marks[0][1][0]  # The list's second copy is made when it is first needed.


def test_nothing_leaks_over_200_models(device):
    def train(width):
        trainer = Trainer(device, width, depth=1).record()
        return trainer(), trainer(), trainer.weights[0].grad.cpu()

    for width in range(4, 8):
        train(width)
    before = held(device)
    for number in range(200):
        train(4 + number % 4)
    after = held(device)
    assert after[1] == before[1] and after[0] - before[0] < 100


def test_freeing_everything_and_exit_with_a_list_in_the_queue(run_python):
    """Without tiled resources, torch-directml releases a buffer once 512 others have been freed after it."""
    code = """
        import gc, keras_dml, torch
        from tests.compiler.steps import Trainer

        device = keras_dml.use_device(0)
        others = [torch.empty(3, device=device) for _ in range(600)]
        for freeing in (True, False):
            trainer = Trainer(device, 64).record()
            batches = [trainer.batch() for _ in range(2)]
            keras_dml.synchronize()
            kept = [trainer.run([batch]) for batch in batches]
            if freeing:
                del trainer, batches, kept
                gc.collect()
                del others
    """
    assert run_python(code, {"SOFTDML_TILED": "0"}).stderr == ""
