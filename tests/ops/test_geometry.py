"""Convolution, pooling, resampling, padding and normalization, over their geometries, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.ops import strategies as some
from tests.ops.comparing import check
from tests.ops.strategies import seeded, values


def ints(data, count, low, high):
    return [data.draw(st.integers(low, high)) for _ in range(count)]


def floats(data, *shape):
    return data.draw(some.tensors(shape, torch.float32))


@pytest.mark.on_cpu("convolution convolution_backward", "size is invalid|no elements")  # The result may be empty.
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("transposed", [False, True])
@seeded(25)
@given(data=st.data(), layout=some.layouts)
def test_convolution(device, rank, transposed, data, layout):
    batch, groups, inputs, outputs = ints(data, 4, 1, 3)
    x = floats(data, batch, groups * inputs, *ints(data, rank, 3, 7))
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    weight = floats(data, *channels, *ints(data, rank, 1, 3))
    bias = floats(data, groups * outputs) if data.draw(st.booleans()) else None
    options = {"stride": ints(data, rank, 1, 3), "padding": ints(data, rank, 0, 2), "dilation": ints(data, rank, 1, 2)}
    if transposed:
        options["output_padding"] = [data.draw(st.integers(0, step - 1)) for step in options["stride"]]
    function = getattr(F, f"conv_transpose{rank}d" if transposed else f"conv{rank}d")
    check(device, function, x, weight, bias, groups=groups, layout=layout, **options)


@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ([2, 4, 3, 3], [4, 4, 3, 3], {"stride": 3}),
        ([2, 4, 3, 3], [4, 4, 3, 3], {"dilation": 2}),
        ([1, 1, 3, 3], [2, 1, 1, 1], {"stride": 2}),  # The weight's gradient is such a convolution.
    ],
    ids=["strided", "dilated", "gradient"],
)
def test_a_padded_convolution_with_one_window(device, x, weight, options):
    check(device, F.conv2d, values(x), values(weight, seed=1).requires_grad_(), padding=1, **options)


@pytest.mark.parametrize("batch", [2, 30])
def test_a_weights_gradient_is_summed_over_few_or_many_values(device, batch):
    x = values([batch, 32, 4, 4])
    weight = values([32, 32, 3, 3]).requires_grad_()
    check(device, F.conv2d, x, weight)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["max", "avg"])
@seeded(25)
@given(data=st.data(), layout=some.layouts, ceil_mode=st.booleans(), flag=st.booleans(), ties=st.booleans())
def test_pooling(device, rank, kind, data, layout, ceil_mode, flag, ties):
    x = floats(data, *ints(data, 2, 1, 2), *ints(data, rank, 4, 7))
    size = ints(data, rank, 1, 4)
    x = x.detach().round().requires_grad_() if ties else x
    window = size, ints(data, rank, 1, 3), [data.draw(st.integers(0, width // 2)) for width in size]
    options = {"ceil_mode": ceil_mode, "return_indices" if kind == "max" else "count_include_pad": flag}
    check(device, getattr(F, f"{kind}_pool{rank}d"), x, *window, layout=layout, **options)


def test_max_pooling_keeps_nan_and_infinities(device):
    check(device, F.max_pool2d, values([2, 3, 8, 8], extreme=True), 2)
    check(device, F.max_pool2d, torch.full((1, 1, 4, 4), -torch.inf), 3, 1, 1)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "bicubic", "area"])
@seeded(15)
@given(data=st.data(), rank=st.integers(1, 3), layout=some.layouts, flags=st.tuples(*[st.booleans()] * 3))
def test_resizing(device, mode, data, rank, layout, flags):
    rank = 2 if mode == "bicubic" else rank
    # Where rounding makes another factor give 1 or 2 times the size, the CPU's gradient is not that of its result.
    scale = data.draw(st.sampled_from([0.5, 1.7, 2.0]))
    options = {"size": ints(data, rank, 1, 9)} if flags[0] else {"scale_factor": scale}
    if mode in ("linear", "bicubic"):
        options.update(align_corners=flags[1], antialias=flags[2] and rank == 2)
    mode = ["linear", "bilinear", "trilinear"][rank - 1] if mode == "linear" else mode
    x = floats(data, 2, 2, *ints(data, rank, 2, 6))
    assume(not options.get("antialias") or F.interpolate(x, mode=mode, **options).shape[-1] > 1)  # See the next test.
    check(device, F.interpolate, x, mode=mode, layout=layout, **options)


def test_antialiased_resizing_to_one_column(device):
    """The CPU repeats the first row's value."""
    x = torch.arange(6.0).view(1, 1, 2, 3).to(device)
    assert F.interpolate(x, [3, 1], mode="bilinear", antialias=True).flatten().tolist() == pytest.approx([1, 2.5, 4])


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@seeded(20)
@given(data=st.data(), rank=st.integers(1, 3), layout=some.layouts)
def test_padding(device, mode, data, rank, layout):
    dtype = data.draw(some.dtypes if mode == "constant" else st.just(torch.float32))
    x = data.draw(some.tensors([2, 2, *ints(data, rank, 4, 5)], dtype))
    value = data.draw(st.sampled_from([0, 1, 5])) if mode == "constant" else None
    check(device, F.pad, x, ints(data, 2 * rank, -(mode == "constant"), 3), mode, value, layout=layout)


@seeded(25)
@given(data=st.data(), shape=some.shapes(1, 5, empty=False), layout=some.layouts)
def test_sliding_windows(device, data, shape, layout):
    x = floats(data, *shape, 9).detach().movedim(-1, 0).requires_grad_()
    check(device, torch.Tensor.unfold, x, data.draw(some.axes(x)), *ints(data, 2, 1, 4), layout=layout)


@seeded(20)
@given(data=st.data(), rest=some.shapes(0, 3, empty=False), layout=some.layouts, flags=st.tuples(*[st.booleans()] * 3))
def test_normalization(device, data, rest, layout, flags):
    training, frozen, single = flags
    channels = 1 if single else 4
    x = floats(data, 5, channels, *rest)
    weight, bias = (floats(data, channels).requires_grad_(not frozen) for _ in range(2))
    mean = values([channels])
    variance = values([channels]).abs() + 0.5
    check(device, F.batch_norm, x, mean, variance, weight, bias, training, layout=layout, tolerance=2e-5)
    check(device, lambda x, *affine: F.layer_norm(x.movedim(1, -1), [4], *affine), x, weight, bias, tolerance=2e-5)
    check(device, F.group_norm, floats(data, 2, 4, 3, *rest), 2, weight, bias, tolerance=2e-5)


@pytest.mark.parametrize("size", [(1, 1), (3, 2), (4, 9), (2, 3, 4)], ids=str)
def test_adaptive_max_pooling_stays_on_the_device(device, size):
    pool = getattr(F, f"adaptive_max_pool{len(size)}d")
    x = values([2, 3, 5, 7]).round().requires_grad_()
    check(device, pool, x, size, return_indices=True, layout="offset")


def test_the_gradient_through_frozen_batch_normalization_stays_on_the_device(device):
    x = values([4, 3, 2]).requires_grad_()
    weight = values([3], seed=1).requires_grad_()
    mean = values([3], seed=2)
    check(device, F.batch_norm, x, mean, mean.exp(), weight, weight, training=False)
