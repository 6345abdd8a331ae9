"""Compiles between a program's steps: Python's share in short turns, and the driver's on other threads.

Python's share stays on the threads that run the steps. On one of its own it would hold the GIL for 5 ms each time that
they let go of it, which torch does in every operator.
"""

import _thread
import atexit
import collections
import contextlib
import enum
import functools
import gc
import os
import time
from collections.abc import Callable, Container, Generator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from keras_dml import reporting, torch_compat, weak
from keras_dml.d3d12.queues import Queue, Ticket
from keras_dml.engines.base import LOCK
from keras_dml.runtime import native

Result = TypeVar("Result")
_MAX_THREADS = min(os.cpu_count() or 1, 12)
# In seconds.
_POLL = 0.0005
_SHORTEST_TURN = 0.01
_AT_EXIT = 1.0  # A driver may not survive the end of a process while it is at work.


class Task(Generic[Result]):
    """A call on another thread. It must not use torch, or the engine's lock, which whoever waits for it holds."""

    def __init__(self, function: Callable[[], Result], is_idle: bool = False, is_urgent: bool = False) -> None:
        """One that `is_idle` only waits. It gets a thread at once, and the exit does not wait for it.

        One that `is_urgent` goes before all that have not begun.
        """
        self.is_done = False
        self.error: Exception | None = None
        self._function = function
        if not (is_idle and _start_thread(self.run)):
            (_queue.appendleft if is_urgent else _queue.append)(self)
            _hire()

    def run(self) -> None:
        try:
            self._result = self._function()
        except Exception as error:
            self.error = error
        self.is_done = True

    def result(self) -> Result:
        """What the call has returned, once it `is_done`."""
        if self.error:
            raise self.error
        return self._result


_queue: collections.deque[Task] = collections.deque()
_busy: set[object] = set()  # A token for each thread that takes tasks from it.
_is_exiting = False
after_exit: list[Callable[[], None]] = []  # These are called once no more tasks are begun.


def _start_thread(function: Callable[[], None]) -> bool:
    if not _is_exiting:
        with contextlib.suppress(RuntimeError):  # Python starts none in an exit handler.
            _thread.start_new_thread(function, ())  # The end of a `Thread` runs a callback, which may lose a Ctrl-C.
            return True
    return False


def _serve(token: object) -> None:
    with contextlib.suppress(IndexError):
        while not _is_exiting:
            _queue.popleft().run()
    _busy.discard(token)


def _hire() -> None:
    """Start a thread, if there is work for one."""
    if _queue and len(_busy) < _MAX_THREADS:
        is_started = False
        try:
            _busy.add(token := object())
            is_started = _start_thread(functools.partial(_serve, token))
        finally:
            if not is_started:
                _busy.discard(token)


def _wait(task: Task, until: float) -> None:
    while not task.is_done and time.monotonic() < until:
        _hire()
        time.sleep(_POLL)


def _need(task: Task, until: float) -> None:
    """Wait for a task that a step cannot do without. If no thread has begun it, this one does."""
    try:
        _queue.remove(task)
    except ValueError:
        return _wait(task, until)
    try:
        task.run()
    finally:
        if not task.is_done:
            _queue.append(task)


@atexit.register
def stop() -> None:
    """Begin no more tasks, as the process ends."""
    global _is_exiting
    _is_exiting = True
    deadline = time.monotonic() + _AT_EXIT
    while _busy and time.monotonic() < deadline:
        time.sleep(_POLL)
    for each in after_exit:
        each()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_busy.clear)


class Stage(enum.Enum):
    """A part of a job, with the percentages at which it starts and ends."""

    TIMING = 5, 45
    COMPILING = 45, 80
    CHECKING = 80, 99


class Pause(NamedTuple):
    """A point at which work can be left for later."""

    waits_for: Task | None = None
    percent: float = 0


# It yields None for a plain pause. It holds no context manager across one, since steps run there.
Work = Generator[Pause | None, None, Result]


def result_of(task: Task[Result]) -> Work[Result]:
    if not task.is_done:
        yield Pause(task)
    return task.result()


def counted(stage: Stage, works: Sequence[Work[Any]], part: tuple[int, int] = (0, 1)) -> Work[None]:
    """Do each of some works, and say how far that is. They are all of a stage, or one part of so many."""
    start, end = stage.value
    for number, work in enumerate(works, 1):
        yield from (each and Pause(each.waits_for) for each in work)
        yield Pause(percent=start + (end - start) * (part[0] + number / len(works)) / part[1])


def finish(work: Work[Result]) -> Result:
    """Do all of some work now."""
    while True:
        try:
            task = (next(work) or Pause()).waits_for
        except StopIteration as stop:
            return stop.value
        if task:
            _need(task, float("inf"))


class Job(Generic[Result]):
    """Work that goes on, turn by turn, for as long as something refers to it."""

    def __init__(self, start: Callable[[], Work[Result]], is_short: bool = False) -> None:
        """Short jobs go first, and are not worth reporting."""
        self.is_done = False
        self.error: Exception | None = None
        self.result: Result | None = None
        self.is_short = is_short
        self.percent = 0.0
        self._start = start
        self._work: Work[Result] | None = None
        self._task: Task | None = None
        self._is_running = False
        _jobs.add(self)

    @property
    def can_go_on(self) -> bool:
        return not (self.is_done or self._is_running) and (self._task is None or self._task.is_done)

    def take_turn(self, until: float) -> None:
        """Go on until that time, or until the driver keeps it waiting. After a Ctrl-C it starts again."""
        with LOCK, native.raw_mode(), torch_compat.no_autocast(), torch_compat.no_torch_function():
            if not self.can_go_on:
                return
            work, self._work = self._work or self._start(), None
            collects = gc.isenabled()
            try:
                gc.disable()  # What a turn makes would live long enough to bring on full collections.
                self._is_running = True
                is_done = self._run(work, until)
                self._work = work
                self.is_done = is_done
            except Exception as error:
                self.error = error
                self.is_done = True
            finally:
                self._is_running = False
                if collects:
                    gc.enable()

    def _run(self, work: Work[Result], until: float) -> bool:
        while True:
            try:
                self._task, percent = next(work) or Pause()
            except StopIteration as stop:
                self.result = stop.value
                return True
            self.percent = max(self.percent, percent)
            if self._task:
                _wait(self._task, min(until, time.monotonic() + _SHORTEST_TURN))
            if time.monotonic() > until or (self._task and not self._task.is_done):
                return False

    def finish(self) -> None:
        while not self.is_done and not self._is_running:
            self.take_turn(time.monotonic() + 1)
            if self._task:
                _need(self._task, time.monotonic() + 1)
            if not self.is_short:
                reporting.note_compiling(None if self.is_done else self.percent, is_blocking=True)


_jobs: weak.Set[Job] = weak.Set()
_gaps = collections.deque([0.0], maxlen=2)  # Between the starts of the last turns.
_last_turn = 0.0


def _overlap(jobs: Sequence[Job], queue: Queue) -> bool:
    """Let jobs work while the adapter runs a step. Gives whether they have had to wait for that, to use it too."""
    with LOCK, native.raw_mode():
        queue.submit([], step := Ticket())
    for job in jobs:
        while job.can_go_on and not queue.has_run(step):
            job.take_turn(time.monotonic() + _SHORTEST_TURN)
    return not queue.is_last(step)


def advance(own: Container[Job | None] = (), queue: Queue | None = None) -> None:
    """Give the jobs half of the program's time, and first to a step's own. Call it once that step is in the queue."""
    global _last_turn
    if not _jobs and not reporting.is_compiling():
        return
    jobs = sorted(_jobs, key=lambda job: (not job.is_short, job not in own))
    now = time.monotonic()
    _gaps.append(now - _last_turn)
    _last_turn = now
    _hire()
    if queue and any(job.can_go_on for job in jobs) and _overlap(jobs, queue):
        now = time.monotonic()  # Or the wait would use up their time, and each step would serve one timing.
    until = now + max(min(_gaps) / 2, _SHORTEST_TURN)  # One long gap is a pause of the user's.
    for job in jobs:
        if job.can_go_on and time.monotonic() < until:
            job.take_turn(until)
        if job.is_done:
            _jobs.pop(job, None)
    reporting.note_compiling(next((job.percent for job in jobs if not (job.is_done or job.is_short)), None))
