"""Random programs of views, shallow copies and writes do the same on the CPU, on the adapter and in a replay.

Their numbers are small integers, so every result is exact.
"""

import copy
import random

import pytest
import torch

from keras_dml.compiler.record.recording import record
from keras_dml.executors.command_list import schedule


def rebound(a, b):
    a.data = b
    return a


def square(a):
    return a.dim() == 2 and len(a) == a.shape[1]


# Each takes two tensors of one shape and dtype.
ALIASES = [
    lambda a, b: a.transpose(0, -1),
    lambda a, b: a[1:] if a.dim() and len(a) > 1 else a,
    lambda a, b: a[..., ::2] if a.dim() else a,
    lambda a, b: a[-1] if a.dim() else a[None],
    lambda a, b: a.diagonal() if a.dim() == 2 else a,
    lambda a, b: a.detach(),
    lambda a, b: a.data,
    lambda a, b: a.detach().data,
    lambda a, b: a.detach().transpose_(0, -1),
    lambda a, b: a.data.unsqueeze_(0).squeeze_(0),
    lambda a, b: a.as_subclass(torch.Tensor),
    lambda a, b: torch.nn.Parameter(a.detach(), requires_grad=False),
]
FUNCTIONS = [
    torch.add,
    torch.mul,
    torch.maximum,
    lambda a, b: -a,
    lambda a, b: a.relu(),
    lambda a, b: a.clone(),
    lambda a, b: a.clone().transpose_(0, -1),
    lambda a, b: torch.where(a > 0, a, b),
    lambda a, b: a.sum(0, dtype=a.dtype),
    lambda a, b: torch.stack([a, b])[1],
    lambda a, b: a.flip(0),
    lambda a, b: a.int().long().int(),
    lambda a, b: a.half().float(),
    lambda a, b: torch.zeros_like(a),
    lambda a, b: torch.arange(a.numel(), device=a.device).view(a.shape).float(),
    lambda a, b: torch.tensor([1.0, 2, 3, 4]).to(a.device),
    lambda a, b: (a.float() @ b.float()).clamp(-4.5, 4.5) if square(a) else a,
    lambda a, b: torch.add(a.data, b.data, out=a.new_empty(0)),
    lambda a, b: a.new_empty(0).set_(b.detach().clone()),
    lambda a, b: a.clone().detach().resize_(1).fill_(1),
    lambda a, b: rebound(a.detach().clone(), (b * 2).detach()),
    lambda a, b: rebound(a.clone().detach(), b.data * 2),
    lambda a, b: copy.deepcopy(a.detach()),
]
WRITES = [
    lambda a, b: a.add_(b.clone()),
    lambda a, b: a.mul_(b.sign()),
    lambda a, b: a.copy_(b.clone()),
    lambda a, b: a.copy_(b.sum()),
    lambda a, b: a.copy_(a * 2 + b),
    lambda a, b: a.copy_(a.T * b.sign()) if square(a) else a,
    lambda a, b: a.masked_fill_(b > 0, 1),
    lambda a, b: a.zero_(),
    lambda a, b: a.neg_(),
]


def program(seed, state, weight, inputs):
    rng = random.Random(seed)
    pool = [*state, *inputs, weight * inputs[0]]

    def pick(candidates):
        return rng.choice(candidates[-4:] if rng.random() < 0.5 else candidates)

    for _ in range(rng.randint(3, 16)):
        a = pick(pool)
        b = pick([x for x in pool if x.shape == a.shape]).to(a.dtype)
        kind = rng.choices([ALIASES, FUNCTIONS, WRITES], [3, 4, 3])[0]
        # What outlives the step must not join its graph.
        pool.append(rng.choice(kind)(a, b if kind is not WRITES or a.requires_grad else b.detach()))
    results = [pick(pool) for _ in range(3)]
    total = sum((x * 2).sum() for x in (*results, weight) if x.requires_grad)
    return [x.detach() for x in (*results, *torch.autograd.grad(total, weight))]


def run(seed, device, lower=None):
    """All that four steps give and leave behind."""
    generator = torch.Generator().manual_seed(seed)

    def numbers():
        return torch.randint(-2, 3, (4, 4), generator=generator).float().to(device)

    state, weight, seen = [numbers(), numbers()], numbers().requires_grad_(), []
    state.append(state[0][1:] if seed % 2 else state[0].T)

    def step(inputs):
        return program(seed, state, weight, inputs)

    for index in range(4):
        inputs = [numbers(), numbers().int()]
        if lower and index == 1:
            attempt = record(step, inputs, [])
            results, step = attempt.results, attempt.finish(lower)
            assert not isinstance(step, str), step
        else:
            results = step(inputs)
        seen.append([x.cpu().clone() for x in (*results, *state, *inputs)])
    return seen


def check(seed, device, lower):
    """Whether the program is a valid one, on which the three agree."""
    try:
        expected = run(seed, "cpu")
    except RuntimeError:  # It writes to what autograd needs.
        return False
    if max(x.abs().max() for step in expected for x in step) > 1000:
        return False
    for each in (None, lower):
        torch.testing.assert_close(run(seed, device, each), expected, msg=lambda text: f"seed {seed}: {text}")
    return True


@pytest.mark.parametrize("kept_bytes", [0, 32, 1 << 20])
def test_random_programs(device, lower, kept_bytes, monkeypatch):
    monkeypatch.setattr(schedule, "_SMALL", kept_bytes)
    assert sum(check(kept_bytes * 10 + seed, device, lower) for seed in range(60)) > 40
