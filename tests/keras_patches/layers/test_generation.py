import keras
import numpy as np
import pytest
import torch
from keras import ops

from keras_dml.keras_patches import versions

pytestmark = pytest.mark.keras
on_the_device = pytest.mark.skipif(versions.keras_version() < (3, 15), reason="older versions keep their own slices")

X = np.arange(60, dtype="float32").reshape(2, 5, 3, 2)


def on_both(function):
    """Its result, and the gradients of its inputs, on the CPU and on the adapter."""

    def run():
        x, update = (ops.convert_to_tensor(each).requires_grad_() for each in (X, -X[:, :2]))
        result = function(x, update)
        (result * result).sum().backward()
        return [None if each is None else each.detach().cpu() for each in (result, x.grad, update.grad)]

    with keras.device("cpu"):
        expected = run()
    torch.testing.assert_close(run(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("start", [0, 3, -4])
def test_slices_at_a_tensor_match_the_cpu(start):
    on_both(lambda x, _: ops.slice(x, [0, ops.array(start), 1, 0], [2, 2, 2, 1]))
    on_both(lambda x, _: ops.slice(x, [ops.array(1), ops.array(start), 1, 0], [1, 2, 2, 1]))
    on_both(lambda x, update: ops.slice_update(x, [0, ops.array(start, "int64"), 0, 0], update))
    on_both(lambda x, update: ops.slice_update(x, [1, ops.array(start), 0, 0], update[:1]))


@on_the_device
@pytest.mark.parametrize("start", [4, -6])
def test_a_slice_that_overruns_is_an_error(start):
    with pytest.raises((IndexError, RuntimeError)):
        ops.slice(X, [0, ops.array(start), 0, 0], [2, 2, 3, 2]).cpu()
    with pytest.raises((IndexError, RuntimeError)):
        ops.slice_update(X, [0, ops.array(start), 0, 0], X[:, :2]).cpu()


@on_the_device
def test_a_decoding_loop_reads_only_its_limit(counters):
    def body(index, x):
        previous = ops.slice(x, [0, index - 1], [2, 1])
        return index + 1, ops.slice_update(x, [0, index], previous * 2)

    limit, start = ops.array(5), (ops.array(1), ops.ones((2, 6)))
    limit.item()
    before = counters()
    _, x = ops.while_loop(lambda *_: True, body, start, maximum_iterations=limit)
    assert (counters() - before).readbacks == 1
    assert x.tolist() == [[1, 2, 4, 8, 16, 32]] * 2


@pytest.mark.parametrize("shape", [(2, 4, 3, 2), (2, 4, 1, 1), (1, 1, 3, 1)])
def test_take_along_axis_with_int32_indices_matches_the_cpu(shape):
    indices = np.random.default_rng(0).integers(-5, 5, shape).astype("int32")
    np.testing.assert_array_equal(ops.take_along_axis(X, indices, axis=1).cpu(), np.take_along_axis(X, indices, 1))
    with pytest.raises(IndexError, match="take_along_axis"):
        ops.take_along_axis(X, indices + 10, axis=1).cpu()


def test_top_k_gives_the_cpus_kind_of_tuple_and_serves_the_metrics():
    scores = np.float32([[1, 3, 2, 0], [4, 0, 2, 3]])
    with keras.device("cpu"):
        kind = type(ops.top_k(scores, 2))
    assert type(ops.top_k(scores, 2)) is kind
    assert float(keras.metrics.SparseTopKCategoricalAccuracy(2)(np.int32([2, 2]), scores)) == 0.5


def test_top_k_keeps_ties_in_order():
    values, places = ops.top_k(np.float32([[1, 3, 2, 3, -1, 2]]), 4)
    assert (values.tolist(), places.tolist(), places.dtype) == ([[3, 3, 2, 2]], [[1, 3, 2, 5]], torch.int64)


def test_einsum_does_not_copy_a_weight_to_suit_the_alphabet(counters):
    def dispatches(subscripts):
        ops.einsum(subscripts, x, weight).cpu()
        before = counters()
        np.testing.assert_array_equal(
            ops.einsum(subscripts, x, weight).cpu().detach(), np.einsum(subscripts, X, values)
        )
        return (counters() - before).dispatches

    x, weight = ops.array(X), keras.Variable(values := np.arange(24, dtype="float32").reshape(3, 2, 4))
    assert dispatches("bquh,uhm->bqm") == dispatches("abcd,cde->abe")


def test_attention_under_a_default_device(device):
    with keras.device("cpu"):
        expected = ops.dot_product_attention(X / 60, X / 60, X)
    for _ in range(2):  # The first call is audited, which takes another way.
        with torch.device(device):
            torch.testing.assert_close(ops.dot_product_attention(X / 60, X / 60, X).cpu(), expected)
