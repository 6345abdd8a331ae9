"""The fused layers give the CPU's outputs, gradients and state."""

import math

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops

import keras_dml
from keras_dml.keras_patches.versions import keras_version
from keras_dml.ops.composite import sequences
from keras_dml.ops.elementwise import SMALL
from tests.training import arrays, assert_close, assert_equal, check_layer, gradients, on, randomize

pytestmark = [pytest.mark.keras, pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")]


def floats(*shape):
    return np.random.default_rng(math.prod(shape)).normal(size=shape).astype("float32")


# The second row has gaps, the third starts late, and the last is masked throughout.
STEPS = np.array([[1, 1, 1, 1, 1], [1, 0, 1, 0, 0], [0, 0, 1, 1, 1], [0, 0, 0, 0, 0]], bool)
PAIRS = STEPS[:, :, None] & STEPS[:, None, :]


def same_on_both(function, tolerance=1e-4):
    with keras_dml.track() as report:
        actual = arrays(function())
    with on("cpu"):
        assert_close(actual, function(), tolerance)
    assert not report.fallbacks


@pytest.mark.parametrize("dropout", [0.0, 0.3])  # Keras takes another path with dropout, even outside of training.
@pytest.mark.parametrize(
    "options",
    [{}, {"use_causal_mask": True}, {"attention_mask": PAIRS}, {"attention_mask": PAIRS, "use_causal_mask": True}],
)
@pytest.mark.parametrize("grouped", [False, True])
def test_attention(grouped, dropout, options):
    def make():
        if grouped:
            return layers.GroupQueryAttention(4, 4, 2, dropout=dropout)
        return layers.MultiHeadAttention(2, 4, value_dim=4, dropout=dropout)

    check_layer(make, floats(4, 5, 6), floats(4, 5, 3), **options)


@pytest.mark.parametrize(("heads", "width"), [(2, 4), (1, 4), (2, 3)])
def test_the_gradient_for_fully_masked_queries_is_the_slope_of_the_result(heads, width):
    def total(*given):
        return (ops.dot_product_attention(*given, mask=PAIRS[:, None]) * ops.array(floats(4, 5, 2, width))).sum()

    shapes = [(4, 5, 2, 4), (4, 5, heads, 4), (4, 5, heads, width)]
    given = [
        ops.convert_to_tensor(floats(*shape) * factor).requires_grad_()
        for shape, factor in zip(shapes, (1, -1, 2), strict=True)
    ]
    for place, grad in enumerate(torch.autograd.grad(total(*given), given)):
        step = grad.sign() * 0.005
        ends = [total(*(x + sign * step if at == place else x for at, x in enumerate(given))) for sign in (1, -1)]
        np.testing.assert_allclose((ends[0] - ends[1]).item() / 2, (grad * step).sum().item(), rtol=1e-3)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_attention_over_another_axis(axis):
    check_layer(
        lambda: layers.MultiHeadAttention(2, 2, dropout=0.1, attention_axes=axis), floats(2, 3, 4), floats(2, 3, 4)
    )


def test_a_long_causal_mask_is_not_uploaded(counters):
    x = ops.ones((1, 600, 1, 2))
    before = counters()
    ops.dot_product_attention(x, x, x, is_causal=True)
    assert (counters() - before).uploaded_bytes < 600 * 600 // 10


@pytest.mark.parametrize("classes", [3, 300])
def test_cross_entropy_is_nan_wherever_a_row_has_nan_or_infinity(classes):
    """The reference is torch's: Keras 3.12 multiplies a logit of -inf by 0."""
    logits, labels = floats(5, classes), torch.zeros(5, dtype=torch.int64)
    logits[0, 2], logits[1, 1], logits[2, 2], logits[3, 0] = np.nan, np.inf, -np.inf, -300
    mine, theirs = ops.convert_to_tensor(logits).requires_grad_(), torch.tensor(logits, requires_grad=True)
    actual = ops.sparse_categorical_crossentropy(labels, mine, from_logits=True)
    expected = torch.nn.functional.cross_entropy(theirs, labels, reduction="none")
    found = [arrays([y, torch.autograd.grad(y.sum(), x)]) for x, y in ((mine, actual), (theirs, expected))]
    for pair in zip(*found, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-7)


def halving(owner, name):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: keras.tree.map_structure(lambda x: x * 0.5, original(*args, **kwargs)))


def hooked(layer):
    layer.register_forward_hook(lambda layer, args, result: keras.tree.map_structure(lambda x: x * 0.5, result))


def attention():
    return layers.MultiHeadAttention(2, 2, dropout=0.1)


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: layers.Conv2D(2, 3), lambda layer: halving(layer, "convolution_op")),
        (layers.BatchNormalization, lambda layer: halving(layer, "_moments")),
        (lambda: layers.LSTM(3, use_cudnn=False), lambda layer: hooked(layer.cell)),
        (lambda: layers.LSTM(3, use_cudnn=False), lambda layer: halving(layer.cell, "_compute_carry_and_output_fused")),
        (lambda: layers.GRU(3, use_cudnn=False), lambda layer: halving(layer.cell, "call")),
        (attention, lambda layer: halving(layer, "_masked_softmax")),
        (attention, lambda layer: hooked(layer._softmax)),
        (attention, lambda layer: hooked(layer._dropout_layer)),
    ],
)
def test_a_fused_layer_steps_aside_for_hooks_and_for_methods_of_the_instance(make, change):
    def run():
        layer = make()
        x = floats(2, 4, 4, 3) if isinstance(layer, layers.Conv2D) else floats(2, 4, 3)
        given = (x, x) if isinstance(layer, layers.MultiHeadAttention) else (x,)
        options = {"training": True} if isinstance(layer, layers.BatchNormalization) else {}
        layer(*given)
        plain = randomize(layer)(*given, **options)
        change(layer)
        changed = layer(*given, **options)
        assert not np.allclose(*arrays([plain, changed]))
        return changed

    same_on_both(run)


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_an_infinite_input_saturates_the_gates(kind):
    x = floats(2, 3, 2)
    x[0, 1, 0] = -np.inf
    check_layer(lambda: kind(3), x)


def test_a_seeded_dropout_drops_an_infinity_too():
    dropped = arrays(keras.random.dropout(np.full(64, -np.inf, "float32"), 0.5, seed=1))[0]
    assert set(dropped) == {0, -np.inf}


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint8", "float32", "float64", "bool"])
def test_an_array_gets_the_dtype_that_keras_gives_it(dtype):
    with on("cpu"):
        expected = ops.convert_to_tensor(np.ones(4, dtype)).dtype
    assert ops.convert_to_tensor(np.ones(4, dtype)).dtype is expected


def test_scatter_by_small_integers():
    assert_equal(ops.scatter(np.uint8([[1], [3], [1]]), np.ones(3, "float32"), (4,)), np.float32([0, 2, 0, 1]))


def test_tiling_by_a_tensor():
    same_on_both(lambda: ops.tile(ops.ones((1, 2)), ops.convert_to_tensor([3, 1])))


@pytest.mark.parametrize("from_logits", [True, False])
def test_a_negative_label_does_what_it_does_in_this_keras(from_logits):
    def run():
        return ops.sparse_categorical_crossentropy(np.array([1, -1]), np.abs(floats(2, 3)), from_logits)

    if keras_version() < (3, 14):
        same_on_both(run)
    else:
        with pytest.raises(IndexError, match="class label"):
            arrays(run())


@pytest.mark.filterwarnings("ignore::keras_dml.FallbackWarning")
@pytest.mark.parametrize("axis", [2, -3])
def test_shuffling_along_an_axis_that_does_not_exist(axis):
    with pytest.raises((IndexError, ValueError, RuntimeError)):
        keras.random.shuffle(floats(3, 4), axis, seed=1)


def test_attention_scores_are_returned_when_asked_for():
    check_layer(lambda: layers.MultiHeadAttention(2, 4), floats(4, 5, 6), floats(4, 3, 6), return_attention_scores=True)


@pytest.mark.skipif(keras_version() < (3, 14), reason="older versions take no bias on the CPU")
def test_attention_bias_gets_its_gradient():
    def run():
        given = [ops.convert_to_tensor(x).requires_grad_() for x in (*floats(3, 2, 5, 2, 4), floats(1, 2, 5, 5))]
        result = ops.dot_product_attention(*given[:3], bias=given[3], scale=0.3)
        return result, gradients(result, given)

    same_on_both(run)


def test_attention_dropout_has_the_gradient_of_its_mask():
    """With the seed fixed the output is linear in the values, so the gradient times the values gives it back."""
    layer, x = layers.MultiHeadAttention(2, 4, dropout=0.5, use_bias=False), ops.convert_to_tensor(floats(4, 5, 6))
    value = ops.convert_to_tensor(floats(4, 5, 3)).requires_grad_()
    result = layer(x, value, key=x, training=True)
    result.sum().backward()
    assert_close((value.grad * value).sum(), result.sum())
    assert not np.allclose(*arrays([result, layer(x, value, key=x)]))


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
@pytest.mark.parametrize("mask", [None, STEPS], ids=["whole", "masked"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_sequences": True, "return_state": True},
        {"return_sequences": True, "zero_output_for_mask": True, "go_backwards": True},
        {"use_bias": False},
    ],
)
def test_recurrence(kind, mask, options):
    check_layer(lambda: kind(3, **options), floats(4, 5, 2), mask=mask)


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
@pytest.mark.parametrize("mask", [None, STEPS], ids=["whole", "masked"])
def test_a_large_recurrence_is_differentiated_in_parts(kind, mask, monkeypatch):
    monkeypatch.setattr(sequences, "SMALL", 16)
    check_layer(lambda: kind(3, return_sequences=True), floats(4, 5, 2), mask=mask)


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_bidirectional(kind):
    check_layer(lambda: layers.Bidirectional(kind(3, return_sequences=True)), floats(4, 5, 2), mask=STEPS)


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_stateful_layers_carry_on(kind):
    def run():
        keras.utils.set_random_seed(0)
        layer = kind(3, stateful=True)
        return [layer(floats(4, 5, 2)) for _ in range(3)], layer.states

    same_on_both(run)


def test_initial_states_get_their_gradients():
    class Seeded(layers.Layer):
        def __init__(self):
            super().__init__()
            self.lstm = layers.LSTM(3, return_state=True)

        def call(self, x, hidden, cell):
            return self.lstm(x, initial_state=[hidden, cell])

    check_layer(Seeded, floats(4, 5, 2), *floats(2, 4, 3))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((6, 3), {}),
        ((2, 4, 3, 1), {}),
        ((2, 3, 4, 5), {"axis": 1, "scale": False}),
        ((2, 2, 3, 2, 4), {"center": False}),
    ],
)
def test_batch_norm(shape, options, training):
    check_layer(lambda: layers.BatchNormalization(momentum=0.6, **options), floats(*shape) + 3, training=training)


@pytest.mark.parametrize("options", [{}, {"axis": (1, 2)}, {"scale": False}, {"center": False}])
def test_layer_norm(options):
    check_layer(lambda: layers.LayerNormalization(**options), floats(4, 5, 6) + 3)


@pytest.mark.parametrize(
    ("make", "inputs", "options"),
    [
        (lambda: layers.MultiHeadAttention(2, 4, dropout=0.1), [floats(2, 5, 6), floats(2, 5, 3)], {}),
        (lambda: layers.GRU(3), [floats(4, 5, 2)], {"mask": STEPS}),
        (lambda: layers.LSTM(3), [floats(4, 5, 2)], {"mask": STEPS}),
        (layers.BatchNormalization, [floats(6, 3)], {"training": True}),
        (lambda: keras.Sequential([layers.Dense(4, "relu"), layers.Dense(2, "tanh")]), [floats(6, 3)], {}),
    ],
)
def test_second_derivatives(make, inputs, options):
    check_layer(make, *inputs, second_order=True, tolerance=1e-3, **options)


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": (3, 2), "strides": (2, 1), "activation": "tanh"},
        {"kernel_size": (1, 5), "padding": "same", "groups": 2},
        {"kernel_size": (2, 3), "padding": "same", "dilation_rate": 2},
        {"kernel_size": 2, "padding": "same"},
        {"kernel_size": 3, "padding": "same", "strides": 2},
        {"kernel_size": 3, "lora_rank": 2},
        {"kernel_size": 3, "use_bias": False},
    ],
)
def test_convolution(options, data_format):
    check_layer(lambda: layers.Conv2D(4, data_format=data_format, **options), floats(2, 4, 7, 6))


@pytest.mark.parametrize("tokens", [7, 700])
def test_embedding(tokens):
    indices = np.random.default_rng(0).integers(-20, 20, (2, tokens), "int32")
    check_layer(lambda: layers.Embedding(20, 3), indices)


@pytest.mark.parametrize("size", [64, SMALL + 64])
def test_relu_at_the_edges(size):
    edges = np.array([np.nan, np.inf, -np.inf, 0, -1, 2, 1e-30, -1e-30], "float32")

    def run():
        x = ops.convert_to_tensor(np.resize(np.repeat(edges, 8), size)).requires_grad_()
        result = ops.relu(x)
        return (
            result,
            ops.relu(x.detach()),
            torch.autograd.grad(result, x, ops.convert_to_tensor(np.resize(edges, size))),
        )

    same_on_both(run, 0)


@pytest.mark.parametrize("classes", [5, 300])
@pytest.mark.parametrize("from_logits", [True, False])
def test_sparse_cross_entropy(classes, from_logits):
    def run():
        x = ops.convert_to_tensor(np.abs(floats(2, 3, classes))).requires_grad_()
        losses = ops.sparse_categorical_crossentropy(np.array([[0, 4, -100], [2, 2, 1]]), x, from_logits)
        return losses, gradients(losses, [x])

    same_on_both(run)


def test_a_label_out_of_range_raises():
    with pytest.raises(IndexError, match=r"class label outside \[0, 5\)"):
        arrays(ops.sparse_categorical_crossentropy(np.array([0, 5]), floats(2, 5), from_logits=True))


@pytest.mark.parametrize(
    "make", [lambda: keras.metrics.MeanIoU(2), keras.metrics.AUC, keras.metrics.Precision, keras.metrics.Mean]
)
def test_metrics(make):
    def run():
        metric, (truth, guess, weight) = make(), np.abs(floats(3, 40, 1)) % 1
        empty = metric.result()
        given = (guess,) if type(metric) is keras.metrics.Mean else (truth.round(), guess.round())
        metric.update_state(*given, sample_weight=weight)
        return empty, metric.result(), metric.variables

    same_on_both(run)


@pytest.mark.parametrize("fill_mode", ["constant", "nearest", "wrap", "mirror", "reflect"])
@pytest.mark.parametrize(("interpolation", "data_format"), [("bilinear", None), ("nearest", "channels_first")])
def test_warping(interpolation, data_format, fill_mode):
    transform = floats(3, 8) * np.float32([1, 1, 9, 1, 1, 9, 0.2, 0.2])

    def run():
        images = ops.convert_to_tensor(floats(3, 4, 5, 2)).requires_grad_()
        result = ops.image.affine_transform(images, transform.copy(), interpolation, fill_mode, 0.5, data_format)
        return result, gradients(result, [images])

    same_on_both(run)


@pytest.mark.parametrize("shape", [(2, 5, 6, 4), (5, 6, 4)])
@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_random_crop(shape, data_format):
    def run():
        images = ops.convert_to_tensor(floats(*shape)).requires_grad_()
        corner = tuple(ops.convert_to_tensor(start, "int32") for start in (2, 1))
        result = layers.RandomCrop(3, 2, data_format=data_format).transform_images(images, corner)
        return result, gradients(result, [images])

    same_on_both(run)


@pytest.mark.parametrize("kernel", ["ones", "zeros"])
def test_spectral_normalization(kernel):
    def run():
        keras.utils.set_random_seed(0)
        layer = layers.SpectralNormalization(layers.Dense(3, kernel_initializer=kernel))
        return layer(floats(2, 4), training=True), layer.weights

    same_on_both(run)


def test_a_seed_gives_the_cpus_initial_weights():
    def weights():
        keras.utils.set_random_seed(3)
        return keras.Sequential(
            [keras.Input((4,)), layers.Dense(3), layers.Dense(2, kernel_initializer="he_normal")]
        ).weights

    with on("cpu"):
        expected = arrays(weights())
    assert_equal(weights(), expected)


@pytest.mark.parametrize("calls", [1, 9])
def test_a_batch_norm_infers_and_then_trains_before_one_backward_pass(calls):
    def function():
        model = randomize(keras.Sequential([keras.Input((3,)), layers.Dense(4), layers.BatchNormalization()]))
        x = floats(6, 3)
        for _ in range(calls):
            loss = ops.mean((model(x, training=False) - model(x * 2, training=True)) ** 3)
            found = torch.autograd.grad(loss, [weight.value for weight in model.trainable_weights])
        return [*found, *model.get_weights()]

    same_on_both(function)
