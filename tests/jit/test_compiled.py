"""`torch.compile` on an adapter is replayed, with eager's results."""

import collections
import copy
import dataclasses
import gc
import pickle
import weakref

import pytest
import torch

import keras_dml

CALLS = 12
SCALE = 2.0
Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    factor: float


class Total:
    def __init__(self, device):
        self.value = torch.zeros(2, 3, device=device)
        self.step = 1


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.LeakyReLU(0.1))


def rows(device):
    return [torch.randn(2, 3, generator=torch.Generator().manual_seed(at)).to(device) for at in range(CALLS)]


def replays(report):
    return sum(x.replayed for x in report.batches.values())


def check(compiled, eager, inputs):
    with keras_dml.track() as report:
        for x in inputs:
            torch.testing.assert_close(compiled(x).cpu(), eager(x).cpu())
    assert replays(report) and not report.eager_steps, report


def in_place(net):
    net.compile()
    return net


def by_forward(net):
    net.forward = torch.compile(net.forward)
    return net


FORMS = {
    "module": torch.compile,
    "options": torch.compile(mode="reduce-overhead", fullgraph=True, dynamic=True),
    "function": lambda net: torch.compile(lambda x: net(x)),
    "in place": in_place,
    "forward": by_forward,
    "within another": lambda net: torch.compile(lambda x, inner=torch.compile(net): inner(x)),  # noqa: B008
    "twice": lambda net: torch.compile(by_forward(net)),
}


@pytest.mark.parametrize("form", FORMS)
@torch.no_grad()
def test_each_form_is_replayed_and_sees_changes(form, device):
    net, plain = network(), network().to(device)
    compiled = FORMS[form](net)
    net.to(device)
    check(compiled, plain, rows(device))
    for each in (net, plain):
        each.eval()[2].negative_slope = 0.5
    check(compiled, plain, rows(device))


@torch.no_grad()
def test_a_compiled_module_is_torchs_and_can_be_copied(device):
    net = network().to(device).eval()
    compiled = torch.compile(net)
    assert list(compiled.state_dict()) == [f"_orig_mod.{name}" for name in net.state_dict()]
    for other in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        check(other, net, rows(device))


def test_training_gives_eagers_weights(device):
    nets = [network().to(device) for _ in range(2)]
    with keras_dml.track() as report:
        for net in (torch.compile(nets[0]), nets[1]):
            optimizer = torch.optim.SGD(net.parameters(), 0.01)
            for x in rows(device):
                optimizer.zero_grad()
                (net(x) - x).square().mean().backward()
                optimizer.step()
    assert replays(report)
    torch.testing.assert_close(*({name: x.cpu() for name, x in net.state_dict().items()} for net in nets))


def test_a_global_is_guarded_even_if_recording_is_forced(device, monkeypatch):
    def scaled(x):
        return x * SCALE

    monkeypatch.setenv("KERAS_DML_RECORD", "on")
    compiled = torch.compile(scaled)
    check(compiled, scaled, rows(device))
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    check(compiled, scaled, rows(device))


def test_effects_happen_in_each_call(device):
    seen = []
    compiled = torch.compile(lambda x: seen.append(1) or x + 1)
    with keras_dml.track() as report:
        for x in rows(device):
            compiled(x)
    assert len(seen) == CALLS and "seen" in report.eager_steps["<lambda>"]


def test_disabled_it_is_the_function(device):
    with keras_dml.track() as report:
        assert torch.compile(lambda x: x + 1, disable=True)(torch.ones(1, device=device)).item() == 2
    assert not report.batches


def test_the_cpu_gets_torchs_compiler(device):
    graphs = []
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    assert compiled(torch.ones(1, device=device)).item() == 2 and not graphs
    assert compiled(torch.ones(1, device="cpu")).item() == 2 and len(graphs) == 1


def test_records_are_taken_apart_and_arguments_may_be_returned(device):
    compiled = torch.compile(lambda batch, pair: (batch.x * batch.factor + pair.y, pair.x))
    with keras_dml.track() as report:
        for at, x in enumerate(rows(device) * 2):
            factor, other = 2.0 + at // CALLS, x + 1
            found, same = compiled(Batch(x, factor), Pair(other, x))
            torch.testing.assert_close(found.cpu(), (x * factor + x).cpu())
            assert same is other
    assert replays(report) > CALLS // 2


def test_a_second_derivative(device):
    def cube(pair):
        return pair.x**3 * pair.y

    compiled = torch.compile(cube)
    for x in rows(device):
        y = compiled(Pair(x.requires_grad_(), 2.0))
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0].cpu(), 12 * x.detach().cpu())


def test_an_object_is_written_in_place_guarded_and_not_kept_alive(device):
    @torch.compile
    def add(total, x):
        total.value.add_(x * total.step)
        return total

    for _ in range(2):
        total = Total(device)
        with keras_dml.track() as report:
            for total.step in (1, 2):
                assert all(add(total, x) is total for x in rows(device))
        assert replays(report) > CALLS
        torch.testing.assert_close(total.value.cpu(), 3 * sum(rows("cpu")))
        references = weakref.ref(total), weakref.ref(total.value)
        total = None
        gc.collect()
        assert not any(reference() is not None for reference in references)


def test_an_object_that_counts_stays_eager(device):
    @torch.compile
    def count(total, x):
        total.step += 1
        return x * total.step

    total = Total(device)
    with keras_dml.track() as report:
        for step, x in enumerate(rows(device), 2):
            torch.testing.assert_close(count(total, x).cpu(), x.cpu() * step)
    assert not replays(report) and "step" in report.eager_steps["count"]


@pytest.mark.parametrize("first", ["keras_dml", pytest.param("torch._dynamo", marks=pytest.mark.full)])
def test_a_function_may_be_compiled_before_an_adapter_is_open(first, run_python):
    code = f"""
        import os, sys
        choice = os.environ.pop("KERAS_DML_DEVICE")
        import {first}, keras_dml, torch

        @torch.compile
        def double(x):
            return 2 * x

        x = torch.ones(2).to(keras_dml.use_device(choice))
        assert all(double(x + at).tolist() == [2 + 2 * at] * 2 for at in range(9))
        assert keras_dml.report().batches["double"].replayed and "keras" not in sys.modules
    """
    run_python(code)


@pytest.mark.parametrize("alias", [torch.Tensor.detach, torch.detach, lambda x: x.data], ids=["method", "op", "data"])
@pytest.mark.parametrize(("is_made_inferring", "is_inferring"), [(False, True), (True, False), (True, True)])
def test_detaching_a_tensor_of_either_mode(alias, is_made_inferring, is_inferring, device):
    with torch.inference_mode(is_made_inferring):
        inputs, weight = rows(device), torch.arange(3.0, device=device)

    def function(x):
        return alias(x).tanh() + alias(weight)

    with torch.inference_mode(is_inferring):
        compiled = torch.compile(function)
        for x in inputs:
            torch.testing.assert_close(compiled(x).cpu(), x.cpu().tanh() + torch.arange(3.0))
