"""torch's random functions: the CPU's draws with no read-back, and dropout's own masks. All can be recorded."""

import pytest
import torch
from scipy import stats
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from keras_dml.compiler.record.recording import record
from keras_dml.executors import tiered

WEIGHTS = torch.rand(5, 40, generator=torch.Generator().manual_seed(0)) * (torch.arange(40) % 3 > 0)
CASES = {
    "randn": lambda x: torch.randn_like(x.T),
    "rand": lambda x: torch.rand(3, device=x.device),
    "randint": lambda x: torch.randint(3, 9, (1,), device=x.device),
    "randperm": lambda x: torch.randperm(9, device=x.device),
    "normal": lambda x: torch.normal(x[:1], x) + torch.normal(x, 2.0) + torch.normal(1.0, x),
    "bernoulli": lambda x: torch.bernoulli(x) + torch.bernoulli(x, 0.3),
    "one of many": lambda x: torch.multinomial(x, 1),
    "without replacement": lambda x: torch.multinomial(x[0], 7),
    "with replacement": lambda x: torch.multinomial(x, 60, True),
    "channels": lambda x: F.dropout1d(x, 0.5) + F.alpha_dropout(x, 0.2, True),
    "gumbel": F.gumbel_softmax,
}


def seeded(function, x, times=3):
    torch.manual_seed(1)
    return [function(x).cpu() for _ in range(times)]


def recorded(function, x):
    return record(lambda given: [function(*given)], [x], []).finish(tiered.compile)


@pytest.mark.parametrize("name", CASES)
def test_eager_and_replayed_draws_are_those_of_the_cpu(name, device):
    expected = seeded(CASES[name], WEIGHTS)
    x = WEIGHTS.to(device)
    torch.testing.assert_close(seeded(CASES[name], x), expected)
    recording = recorded(CASES[name], x)  # It refuses a step that reads back.
    torch.testing.assert_close(seeded(lambda x: recording([x])[0], x), expected)


@pytest.mark.parametrize(
    "call", [lambda x: (-x).multinomial(1), lambda x: (x * 0).multinomial(2, True), lambda x: (x + 1).bernoulli()]
)
def test_what_is_no_distribution_gives_no_sample(call, device):
    with pytest.raises(IndexError, match="out of range"):
        call(WEIGHTS.to(device)).cpu()


@pytest.mark.parametrize("inplace", [False, True])
def test_dropout(inplace, device):
    x = torch.ones(200, 200, device=device, requires_grad=True)
    first, second, _ = seeded(lambda x: F.dropout(x * 1, 0.25, inplace=inplace), x)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    counts = ((first > 0) * 2 + (second > 0)).flatten().bincount()
    assert stats.chisquare(counts, [2500, 7500, 7500, 22500]).pvalue > 1e-4
    (again,) = seeded(lambda x: F.dropout(x * 1, 0.25, inplace=inplace), x, 1)
    assert torch.equal(again, first) and torch.equal(torch.autograd.grad(again.sum(), x)[0].cpu(), first)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_a_mask(reentrant, device):
    def gradient(x, call=lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        F.dropout(call(lambda y: F.dropout(y, 0.5).square(), x := x.detach().requires_grad_()), 0.5).sum().backward()
        return x.grad

    x = WEIGHTS.to(device)
    expected = seeded(lambda x: gradient(x, lambda f, x: f(x)), x)
    torch.testing.assert_close(seeded(gradient, x), expected)
    recording = recorded(gradient, x)
    torch.testing.assert_close(seeded(lambda x: recording([x])[0], x), expected)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda x: torch.manual_seed(3) and torch.rand_like(x), "seeds or rewinds"),
        (lambda x: (torch.rand_like(x), torch.manual_seed(3))[0], "seeds or rewinds"),
        (lambda x: x.clone().normal_(generator=torch.Generator()), "Generator of its own"),
        (lambda x: x + torch.rand(40).to(x.device), "on the host"),
    ],
)
def test_draws_that_a_replay_could_not_repeat_are_not_recorded(step, reason, device):
    assert reason in recorded(step, WEIGHTS.to(device))


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("name", ["normal_", "uniform_", "exponential_", "bernoulli_", "log_normal_", "cauchy_"])
def test_a_tensor_with_gaps_gets_the_cpus_draws(name, start, device):
    def filled(where):
        torch.manual_seed(0)
        x = torch.zeros(8, 12, device=where)
        getattr(x[:, start::2], name)()
        getattr(x.T[start:5], name)()
        return x.cpu()

    assert torch.equal(filled(device), filled("cpu"))
