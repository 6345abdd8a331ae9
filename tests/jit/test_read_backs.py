"""A step that reads a value back says what for, and a view as another dtype reads nothing back."""

import keras
import pytest
import torch

import keras_dml
from keras_dml import reporting
from tests.ops.replaying import check_fused
from tests.training import assert_equal


def reason(function):
    step = keras_dml.jit(lambda x: function(x))
    with keras_dml.track() as report:
        for _ in range(2):
            step(torch.rand(3, 3))
    return report.eager_steps["<lambda>"]


@pytest.fixture(autouse=True)
def silent(monkeypatch):
    monkeypatch.setattr(reporting, "_policy", "silent")


@pytest.mark.parametrize(
    ("function", "cause", "remedy"),
    [
        (torch.linalg.inv, "aten::linalg_inv_ex on the CPU", "docs/operators.md"),
        (lambda x: x[x > 0].sum(), "aten::index.Tensor on the CPU", "keep the shape fixed"),
        (lambda x: x * x.sum().item(), "test_read_backs.py", "where()"),
        (lambda x: torch.distributions.Normal(x, 1, True).mean * 2, "to validate", "validate_args=False"),
        (lambda x: (x * 2).view(torch.int32), "as another dtype", "clone()"),
    ],
)
def test_the_reason_has_the_cause_and_a_remedy(function, cause, remedy):
    found = reason(function)
    assert cause in found and remedy in found, found


def test_an_operator_that_was_sent_to_the_cpu():
    keras_dml.force_cpu("tanh")
    try:
        assert "force_cpu or KERAS_DML_CPU_OPS; take that setting back" in reason(torch.tanh)
    finally:
        keras_dml.force_cpu("tanh", enabled=False)


@pytest.mark.keras
def test_accumulation_by_an_optimizer_of_the_users():
    class Own(keras.optimizers.Lamb):
        def update_step(self, *args):
            super().update_step(*args)

    optimizer, weight = Own(gradient_accumulation_steps=9), keras.Variable(torch.ones(3, 3))
    optimizer.build([weight])
    assert "whether an update is due" in reason(lambda x: optimizer.apply([x], [weight]))


def truncated(x):
    y = x.t() * 2
    y.view(torch.int32)[1:].bitwise_and_(-65536)
    return y


BITS = {
    "there and back": lambda x: x * (x.view(torch.int32) & -65536).view(torch.float32),
    "bytes": lambda x: x[1:].view(torch.uint8)[:, 3::4].clone(),
    "wider": lambda x: (x > 0.5).view(torch.int32) + 1,
    "an odd size": lambda x: (x[:, 0] > 0.5).view(torch.int8) * 2,
    "written": truncated,
}


@pytest.mark.parametrize("name", BITS)
def test_a_view_as_another_dtype_is_replayed(device, name):
    step, batches = keras_dml.jit(BITS[name]), torch.rand(4, 3, 4)
    with keras_dml.track() as report:
        assert_equal([step(x) for x in batches], [BITS[name](x) for x in batches])
    assert report.executors and not report.eager_steps, report
    check_fused(device, BITS[name], batches[0])
