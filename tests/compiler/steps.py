"""A small training step in plain torch, and its recording."""

import functools

import torch

from keras_dml import caches
from keras_dml.compiler.record.recording import record
from keras_dml.executors import tiered
from keras_dml.executors.background import Job
from keras_dml.executors.command_list import programs
from keras_dml.executors.tiers import COMMAND_LIST, FUSED_LIST
from keras_dml.executors.validation import self_test, shader_trial


class Trainer:
    """Until `record` is called, and always on the CPU, it runs eagerly."""

    def __init__(self, device, width=8, depth=2):
        self.device, self._generator = device, torch.Generator().manual_seed(0)
        self.weights = [(self.batch(width, width) / width**0.5).requires_grad_() for _ in range(depth)]
        self.run = self.step

    def batch(self, rows=4, width=None):
        return torch.randn(rows, width or len(self.weights[0]), generator=self._generator).to(self.device)

    def step(self, inputs):
        x = inputs[0]
        for weight in self.weights:
            weight.grad, x = None, (x @ weight).tanh()
        (loss := x.square().mean()).backward()
        for weight in self.weights:
            weight.data.sub_(weight.grad, alpha=0.5)
        return [loss.detach()]

    def record(self, rows=4, executor=COMMAND_LIST.build):
        if str(self.device) == "cpu":
            self.step([self.batch(rows)])
        else:
            attempt = record(self.step, [self.batch(rows)], self.weights)
            self.run = attempt.finish(executor)
        return self

    def __call__(self, rows=4):
        return self.run([self.batch(rows)])[0]


def assert_like_the_cpu(history, device):
    """`history` takes a device, and gives tensors."""
    actual, expected = ([x.detach().cpu() for x in history(each)] for each in (device, "cpu"))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def use_empty_cache(monkeypatch, folder, device):
    """The default executor, on a cache of its own, in a process whose self-tests have passed."""
    self_test.require(device, COMMAND_LIST)
    self_test.require(device, FUSED_LIST)
    monkeypatch.delenv(tiered.VARIABLE, raising=False)
    monkeypatch.setenv(caches.VARIABLE, str(folder))


def wait_for_lists(monkeypatch):
    """Each list is used from the step at which it is due, as with a warm cache."""
    start = Job.__init__
    monkeypatch.setattr(Job, "__init__", lambda job, *args, **options: [start(job, *args, **options), job.finish()][0])


def forget_kernels(monkeypatch):
    """As in a new process. A test that spoils kernels must have a cache of its own too."""
    monkeypatch.setattr(programs, "_made", {})
    monkeypatch.setattr(shader_trial, "_passed", set())
    for name in ("shader_of", "_generated"):
        monkeypatch.setattr(programs, name, functools.cache(getattr(programs, name).__wrapped__))
