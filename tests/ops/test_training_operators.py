"""What other libraries' steps use. None of it may fall back, or read a value back."""

import pytest
import torch
from torch.nn import functional as F

from keras_dml.compiler.record.recording import record
from tests.ops.comparing import check


def numbers(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def check_on_device(device, function, *args, **options):
    check(device, function, *args, **options)
    given = [x.detach().to(device).requires_grad_(x.requires_grad) for x in args]

    def step(_):
        if (result := function(*given)).requires_grad:
            result.sum().backward()
        return []

    assert record(step, [], []).tape.refusal is None


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"include_last_offset": True}])
def test_bags_with_repeats_padding_and_none_in_them(mode, options, device):
    ids = torch.tensor([1, 2, 2, 7, 0, 2, 5, 5, 3, 8, 1])
    offsets = torch.tensor([0, 0, 5, 6, 11])
    check_on_device(device, lambda *x: F.embedding_bag(*x, mode=mode, **options), ids, numbers(9, 4), offsets)


def test_bags_with_weights_and_bad_offsets(device):
    def weighted(ids, table, offsets, weights):
        return F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=weights)

    for offsets in ([0, 2], [1, 2], [0, 9]):
        check(device, weighted, torch.tensor([1, 2, 2]), numbers(3, 4), torch.tensor(offsets), numbers(3))


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize(("padding", "aligned"), [("zeros", False), ("border", True), ("reflection", False)])
def test_grid_sample(mode, padding, aligned, device):
    sample = lambda x, grid: F.grid_sample(x, grid, mode, padding, aligned)  # noqa: E731
    check_on_device(device, sample, numbers(2, 3, 5, 6), numbers(2, 4, 3, 2, seed=1), tolerance=3e-5)


def test_grid_sample_of_a_volume(device):
    check_on_device(device, F.grid_sample, numbers(2, 2, 3, 4, 5), numbers(2, 2, 3, 4, 3, seed=1), tolerance=3e-5)


def test_a_spectrogram(device):
    def spectrogram(x, window):
        spectrum = torch.stft(x, 200, 80, window=window, normalized=True, return_complex=True)
        return spectrum[..., :-1].abs() + (spectrum.real * spectrum.imag)[..., 1:]

    check_on_device(device, spectrogram, numbers(500).detach(), torch.hann_window(200))


@pytest.mark.on_cpu("mul", "complex")
def test_views_of_a_spectrum_see_a_write_to_it(device):
    def written(x):
        spectrum = torch.fft.rfft(x)
        part = spectrum.imag
        row = spectrum[1]
        row.mul_(1j)
        return part.cpu(), spectrum.cpu()

    check(device, written, numbers(2, 6).detach())


def test_cumprod_with_zeros(device):
    x = numbers(3, 11).detach()
    x[0, 4] = x[1, 2] = x[1, 7] = 0
    check_on_device(device, lambda x: x.cumprod(1), x.requires_grad_())


@pytest.mark.parametrize("invert", [False, True])
def test_isin(invert, device):
    x = torch.tensor([[1, 5], [2**40, -3]])
    among = torch.tensor([2**40, 0, 1, 1])
    check_on_device(device, lambda x, y: torch.isin(x, y, invert=invert) ^ torch.isin(x, 5), x, among)


@pytest.mark.parametrize("options", [{"reduction": "none"}, {"zero_infinity": True, "blank": 4}])
def test_ctc_with_repeats_short_inputs_and_no_alignment(options, device):
    def loss(x, *rest):
        return F.ctc_loss(x.log_softmax(2), *rest, **options)

    targets = torch.tensor([[1, 1, 2], [3, 2, 9], [9, 9, 9], [2, 2, 2]])
    check_on_device(device, loss, numbers(7, 4, 5), targets, torch.tensor([7, 4, 3, 4]), torch.tensor([3, 2, 0, 3]))
    check(device, lambda x, y: loss(x, y, (7, 4), (3, 2)), numbers(7, 2, 5), torch.tensor([1, 1, 2, 3, 2]))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.Adam, {"amsgrad": True, "maximize": True, "weight_decay": 0.1, "betas": (0.0, 0.9)}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (torch.optim.SGD, {"momentum": 0.5, "dampening": 0.3}),
    ],
)
def test_fused_optimizers_under_a_scaler_that_skips_a_step(kind, options, device):
    def train(where, **how):
        weights = [numbers(3, size).detach().to(where).requires_grad_() for size in (1, 4)]
        optimizer = kind(weights, 0.1, **options, **how)
        scaler = torch.amp.GradScaler(torch.device(where).type, 64)
        for factor in (1, 2, torch.inf, 3):
            optimizer.zero_grad()
            scaler.scale(sum(x.square().sum() for x in weights) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return [x.detach().cpu() for x in weights]

    for how in ("fused", "foreach"):
        torch.testing.assert_close(train(device, **{how: True}), train("cpu"))
