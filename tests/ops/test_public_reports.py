"""Small programs written from public bug reports. Each docstring says what plain torch-directml does."""

import pytest
import torch
import torch.nn.functional as F

import keras_dml
from tests.ops.comparing import HALF_STEP, tensors
from tests.ops.fallbacks import has_float64


def _randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def _leaf(device, *shape, seed=0):
    return _randn(*shape, seed=seed).to(device).requires_grad_()


def _seeded(module, device):
    with torch.no_grad():
        for i, p in enumerate(module.parameters()):
            p.copy_(0.3 * _randn(*p.shape, seed=100 + i))
    return module.to(device)


def _steps(device, optimizer, **options):
    w = _leaf(device, 3, 4)
    opt = optimizer([w], lr=0.1, **options)
    for step in range(3):
        w.grad = _randn(3, 4, seed=step + 1).to(device)
        opt.step()
    return w.detach()


def case_float_times_bool(device):  # microsoft/DirectML#737
    """A new tensor made from float times bool comes out as bool too."""
    x = _randn(6).to(device)
    keep = (_randn(6, seed=1) > 0).to(device)
    return [x * keep, keep * x]


def case_unreduced_cross_entropy_grad(device):  # microsoft/DirectML#739, #740
    """Per-row cross entropy has the right value, but a zero first weight erases every row's gradient."""
    logits = _leaf(device, 6, 5)
    labels = torch.tensor([1, 4, 0, 2, 2, 3]).to(device)
    weight = torch.tensor([0.0, 0.0, 1.0, 2.0, 1.0, 0.5]).to(device)
    rows = F.cross_entropy(logits, labels, reduction="none")
    ((rows * weight).sum() / weight.sum()).backward()
    return [rows.detach(), logits.grad]


def case_element_assignment(device):  # microsoft/DirectML#696
    """Window sums stored one element at a time add up to something other than the CPU's total."""
    image = _randn(2, 4, 4).to(device)
    taps = _randn(2, 3, 3, seed=1).to(device)
    out = torch.zeros(2, 2, 2).to(device)
    for n in range(8):
        c = n // 4
        row = n // 2 % 2
        col = n % 2
        out[c, row, col] = (image[c, row : row + 3, col : col + 3] * taps[c]).sum()
    return [out, out.sum(0)]


def case_uneven_reflect_pad(device):  # microsoft/DirectML#687
    """Mirror padding applies the width amounts to the height and the other way round."""
    return F.pad(_randn(1, 2, 5, 6).to(device), (2, 2, 0, 0), mode="reflect")


def case_integer_constant_pad(device):  # microsoft/DirectML#387
    """Zero padding an integer tensor wipes out its contents."""
    return F.pad(torch.arange(1, 5).view(1, 1, 2, 2).to(device), (1, 1, 1, 1))


def case_bilinear_upsample(device):  # microsoft/DirectML#482
    """Doubling an image bilinearly gives values far from the CPU's."""
    return F.interpolate(_randn(1, 3, 8, 8).to(device), scale_factor=2, mode="bilinear")


def case_eye(device):  # microsoft/DirectML#431
    """An identity matrix made on the device has no elements."""
    return torch.eye(4, device=device)


def case_float64_matmul(device):  # microsoft/DirectML#398
    """A double matrix product is only as precise as a float one (compare at 1e-12)."""
    a, b = (_randn(32, 32, seed=s, dtype=torch.float64).to(device) for s in (0, 1))
    return a @ b


def case_copy_between_adapters(device):  # microsoft/DirectML#443
    """Values sent straight from one adapter to another arrive as zeros (needs two adapters)."""
    other = device if device.type == "cpu" else torch.device(device.type, 1 - (device.index or 0))
    return _randn(5).to(device).to(other)


def case_causal_mask_fill_triu(device):  # Comfy-Org/ComfyUI pull 6542
    """A causal mask made by filling with the lowest float and keeping the upper triangle spoils the output."""
    return torch.empty(4, 4, device=device).fill_(torch.finfo(torch.float32).min).triu_(1)


def case_batch_norm_running_stats(device):  # microsoft/DirectML#359, #362
    """A network with batch normalisation trains well, then scores badly in evaluation mode."""
    norm = _seeded(torch.nn.BatchNorm2d(3), device)
    for step in range(3):
        norm((2 * _randn(4, 3, 5, 5, seed=step) + 1).to(device))
    out = norm.eval()(_randn(2, 3, 5, 5, seed=9).to(device))
    return [norm.running_mean, norm.running_var, out.detach()]


def case_layer_norm_of_view(device):  # microsoft/DirectML#588
    """Layer normalisation of a transposed view reads the data in the wrong order."""
    x = _randn(2, 5, 5).to(device)
    scale = _randn(5, seed=1).to(device)
    shift = _randn(5, seed=2).to(device)
    return [F.layer_norm(view, (5,), scale, shift) for view in (x.transpose(1, 2), x[:, ::2])]


def case_half_power(device):  # microsoft/DirectML#370
    """Half-precision powers land one rounding step away from the CPU's. Direct3D allows that much, and no more."""
    base = torch.tensor([0.6094, 1.7, 0.21]).half()
    power = torch.tensor([0.5024, -0.8, 1.3]).half()
    return base.to(device) ** power.to(device)


def case_scalar_minus_tensor(device):  # microsoft/DirectML#699
    """Without double support, a Python float minus a float32 tensor is refused."""
    return 2.5 - _randn(4).to(device)


def case_print_tensor(device):  # microsoft/DirectML#396, #430
    """Without double support, turning a float32 tensor into text is refused."""
    x = _randn(2, 3).to(device)
    repr(x)
    return x


def case_lstm(device):  # microsoft/DirectML#654, #677
    """An LSTM falls back to a fused cell that the CPU does not have."""
    return _seeded(torch.nn.LSTM(3, 4), device)(_randn(5, 2, 3).to(device))[0].detach()


def case_conv3d(device):  # microsoft/DirectML#663
    """A volume convolution is refused for having five dimensions."""
    return F.conv3d(_randn(1, 2, 4, 4, 4).to(device), _randn(3, 2, 2, 2, 2, seed=1).to(device))


def case_group_norm_grad(device):  # microsoft/DirectML#678
    """Training through group normalisation fails after falling back to the CPU."""
    x = _leaf(device, 2, 4, 3, 3)
    norm = _seeded(torch.nn.GroupNorm(2, 4), device)
    (norm(x) * _randn(2, 4, 3, 3, seed=1).to(device)).sum().backward()
    return [x.grad, norm.weight.grad, norm.bias.grad]


def case_bfloat16(device):  # microsoft/DirectML#688
    """Moving bfloat16 data to the device kills the interpreter."""
    return _randn(4).bfloat16().to(device).float()


def case_stft(device):  # microsoft/DirectML#704, #421
    """A short-time Fourier transform kills the interpreter over its complex result."""
    window = torch.hann_window(16).to(device)
    return torch.stft(_randn(64).to(device), 16, window=window, return_complex=True).abs()


def case_legacy_new(device):  # microsoft/DirectML#400
    """The old Tensor.new constructor does not know the device."""
    return _randn(3).to(device).new(2).fill_(7)


def case_device_generator(device):  # microsoft/DirectML#374
    """A random generator cannot be made for the device."""
    return torch.tensor(torch.Generator(device).manual_seed(5).initial_seed()).to(device)


def case_cumsum_bool_and_int32(device):  # microsoft/DirectML#343, #368
    """Running totals of bool and int32 tensors raise an error with no text."""
    flags = (_randn(2, 6) > 0).to(device)
    return [flags.cumsum(1), flags.int().cumsum(1)]


def case_adam(device):  # microsoft/DirectML#675
    """Adam's moving average leaves the device on every step."""
    return _steps(device, torch.optim.Adam)


def case_foreach_adamw(device):  # microsoft/DirectML#604, #626
    """The list form of AdamW leaves the device on every step."""
    return _steps(device, torch.optim.AdamW, foreach=True)


def case_scatter_add_repeats(device):
    """Adding into the same slot more than once keeps only one contribution."""
    return torch.zeros(4).to(device).scatter_add(0, torch.tensor([0, 2, 0, 2]).to(device), _randn(4).to(device))


def case_triangles(device):
    """Triangles of batched, non-square matrices keep the wrong elements."""
    x = _randn(2, 3, 5).to(device)
    return [x.tril(), x.triu(), x.tril(-1), x.triu(2)]


def case_full_dtype(device):
    """A tensor filled with a Python float comes out as float64."""
    return torch.full((3,), 1.5, device=device)


def case_var_std(device):
    """The variance of a whole tensor divides by n instead of n - 1."""
    x = _randn(3, 4, 5).to(device)
    return [x.var(), x.var(1), x.var((0, 2), correction=0), x.std(), x.std(-1, correction=0, keepdim=True)]


def case_conv_transpose_output_padding(device):
    """A transposed convolution with output padding gives wrong values."""
    x = _randn(1, 4, 4, 4).to(device)
    w = _randn(4, 2, 3, 3, seed=1).to(device)
    return F.conv_transpose2d(x, w, stride=2, padding=1, output_padding=1)


def case_flip_negative_axis(device):
    """Reversing along an axis counted from the end kills the interpreter."""
    return _randn(2, 3, 4).to(device).flip(-1)


def case_slice_assignment(device):
    """Writing into a slice may be lost or land in the wrong place."""
    a, b, c = (_randn(4, 5).to(device) for _ in range(3))
    a[1:3, 2:] = _randn(2, 3, seed=1).to(device)
    b[:, ::2] = 9.0
    c[2] += 1
    return [a, b, c]


def case_max_pool_indices(device):
    """Max pooling numbers its winners across the whole tensor instead of per plane."""
    return list(F.max_pool2d(_randn(2, 2, 4, 4).to(device), 2, return_indices=True))


def case_where_and_masked_fill(device):
    """Selecting by mask may go wrong with broadcasting or infinities."""
    x = _randn(3, 4).to(device)
    mask = torch.tensor([True, False, False, True]).to(device)
    return [x.masked_fill(mask, -torch.inf), torch.where(mask, x, 0.0)]


def case_argmax(device):
    """The position of the maximum may differ on ties or over a whole tensor."""
    x = torch.tensor([[1.0, 3.0, 3.0], [4.0, 0.0, 4.0]]).to(device)
    return [x.argmax(), x.argmax(0), x.argmax(-1), x.t().argmax(1)]


CASES = {name.removeprefix("case_"): case for name, case in dict(globals()).items() if name.startswith("case_")}
ON_CPU = {
    "float64_matmul": [pytest.mark.on_cpu("mm", "float64")],
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", [pytest.param(name, marks=ON_CPU.get(name, ())) for name in CASES])
def test_matches_the_cpu(device, name):
    if name == "copy_between_adapters" and keras_dml.device_count() < 2:
        pytest.skip("it needs two adapters")
    if name == "float64_matmul" and not has_float64():
        pytest.skip("it needs an adapter with float64")
    actual, expected = (tensors(CASES[name](where)) for where in (device, torch.device("cpu")))
    assert all(x.device.type == device.type for x in actual)
    rtol, atol = {"float64_matmul": (1e-12, 1e-12), "half_power": (HALF_STEP, 0)}.get(name, (2e-6, 2e-6))
    torch.testing.assert_close([x.cpu() for x in actual], expected, rtol=rtol, atol=atol)
