"""Every decomposition that keras-dml uses is compared with the CPU on OpInfo's samples, or on ours if it has none."""

import pytest
import torch

import keras_dml
from keras_dml.ops.decompositions import ALLOWED
from tests.ops.comparing import check
from tests.ops.fallbacks import declaring
from tests.ops.strategies import values
from tests.upstream.opinfo import OPERATORS, accepted_errors
from tests.upstream.test_opinfo import sweep

aten = torch.ops.aten
OWN_SAMPLES = {
    aten._addmm_activation.default: [
        ((values([4]), values([3, 5], seed=1), values([5, 4], seed=2)), options)
        for options in ({}, {"use_gelu": True}, {"beta": 0, "alpha": -2})
    ],
    aten._weight_norm_interface.default: [
        ((values([4, 3, 2]), values([4, 1, 1], seed=1), 0), {}),
        ((values([4, 3, 2], extreme=True), values([1, 1, 2], seed=1), 2), {}),
        ((torch.zeros(2, 3), values([2, 1])), {}),
    ],
}


def opinfo_name(op):
    return op.overloadpacket.__name__.removesuffix("_backward").replace("special_", "special.")


def compare_with_the_cpu(op, device):
    if op not in OWN_SAMPLES:
        assert opinfo_name(op) in OPERATORS, f"OpInfo has no {opinfo_name(op)}. Add samples to OWN_SAMPLES."
        sweep(opinfo_name(op), torch.float32, device)
        assert accepted_errors(opinfo_name(op), device) == []
        return
    with declaring([]):
        for args, kwargs in OWN_SAMPLES[op]:
            check(device, op, *args, **kwargs)


def assert_is_compared_on_the_adapter(op, device):
    with keras_dml.check() as checked, keras_dml.track() as report:
        compare_with_the_cpu(op, device)
    assert op.name() not in [row.operator for row in report.fallbacks], f"{op.name()} ran on the CPU"
    assert checked.compared[op.name()], f"no sample reaches {op.name()}"


@pytest.mark.parametrize("op", ALLOWED, ids=str)
def test_matches_the_cpu_and_stays_on_the_adapter(device, op):
    assert_is_compared_on_the_adapter(op, device)


def test_an_operator_without_samples_fails(device):
    with pytest.raises(AssertionError, match="OpInfo has no _euclidean_dist"):
        assert_is_compared_on_the_adapter(aten._euclidean_dist.default, device)


def test_an_operator_that_its_samples_do_not_reach_fails(device):
    with pytest.raises(AssertionError, match=r"no sample reaches aten::neg\.int"):
        assert_is_compared_on_the_adapter(aten.neg.int, device)
