"""What a language model's step needs: matrix-vector kernels, their prologues, and a cache that is changed in place."""

import pytest
import torch
from torch.nn import functional as F

from keras_dml.compiler.passes.fusion import matvec
from keras_dml.compiler.record.lazy import LazyTape
from keras_dml.compiler.record.recording import record
from keras_dml.executors import tiered
from keras_dml.executors.tiers import FUSED_LIST
from keras_dml.primitives import linear
from keras_dml.tensors import checks
from tests.compiler.fusion.comparing import assert_within_rounding, check, fused, names, use_target
from tests.compiler.fusion.test_matmuls import whole


def randn(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device)


def loops(recording):
    kernels = [each.op for each in recording.executable.graph.instructions if not each.primitive]
    return [loop for each in kernels for loop in each.program.loops]


class TestMatrixVectorKernels:
    @pytest.fixture(autouse=True)
    def none_is_small(self, monkeypatch):
        monkeypatch.setattr(linear, "FEW_TERMS", 0)

    @pytest.mark.parametrize(
        ("rows", "terms", "columns", "dtype"),
        [
            (1, 64, 67, torch.float32),
            (7, 131, 64, torch.float32),
            (3, 70, 66, torch.float16),
            (1, 65, 65, torch.float16),
        ],
    )
    def test_any_width_in_either_layout_and_on_either_side(self, rows, terms, columns, dtype, device):
        x, weights = whole(device, rows, terms, dtype=dtype), whole(device, terms, columns, dtype=dtype)
        weights[terms - 1, columns - 1], weights[0, 0] = torch.nan, torch.inf

        def function(x, weights, transposed):
            return [(x @ weights).relu(), x @ transposed.T, transposed @ x.T]

        recording = check(function, x, weights, weights.T.contiguous(), is_tried=True)
        assert "fused reduction" in names(recording) and set(names(recording)) <= {"fused reduction", "fused"}

    def test_a_thread_serves_all_the_vectors(self, device):
        (loop,) = loops(check(lambda x, weights: [x @ weights], whole(device, 5, 96), whole(device, 96, 80)))
        assert (loop.size, len(loop.stores)) == (80, 5)

    @pytest.mark.parametrize(("terms", "threads", "most"), [(3072, 1 << 18, 2048), (4099, 1, 64)])
    def test_a_long_sum_is_cut_into_parts(self, terms, threads, most, device, monkeypatch):
        use_target(monkeypatch, threads=threads)
        monkeypatch.setattr(matvec, "_MOST_TERMS", most)
        x, weights = whole(device, 2, 2, terms), whole(device, 2, terms, 64)
        assert names(check(lambda x, weights: [x @ weights + 1], x, weights)) == ["fused reduction"] * 2


@pytest.mark.parametrize("rows", [1, 3])
def test_a_norm_and_a_softmax_are_computed_by_the_kernel_that_uses_them(rows, device):
    first, second, scale = randn(device, 72, 80) / 8, randn(device, 80, 64), randn(device, 72)

    def function(x):
        centred = x - x.mean(-1, keepdim=True)
        normal = centred * (centred * centred).mean(-1, keepdim=True).rsqrt() * scale
        return [(normal @ first).softmax(-1) @ second]

    recording = check(function, randn(device, rows, 72), tolerance=2e-5, is_tried=True)
    assert names(recording) == ["fused reduction"] * 2


def test_a_prologue_is_not_moved_past_a_write_to_what_it_reads(device):
    weights = randn(device, 64, 64)

    def function(x):
        normal = F.normalize(x.exp(), p=1, dim=-1).sigmoid()
        x.mul_(2)
        return [normal @ weights]

    check(function, randn(device, 1, 64), tolerance=2e-5)


def layered(cache, place, new):
    """As in KerasHub: each layer's keys and values are taken out, given a token, and stacked again."""
    layers = [[cache[:, at, part].index_copy(1, place, new * (at - part)) for part in (0, 1)] for at in range(5)]
    total = sum(keys.sum(1) * values.sum(1) for keys, values in layers)
    updated = torch.stack([torch.stack(each, 1) for each in layers], 1)
    checks.ungated(lambda: cache.copy_(updated))
    return [total]


def swapping(cache, place, new):
    updated = torch.stack([cache[:, at].index_copy(2, place, torch.stack([new, new], 1)) for at in (1, 0, 2, 3, 4)], 1)
    checks.ungated(lambda: cache.copy_(updated))
    return [new + 1]


def from_before_a_write(cache, place, new):
    updated = cache.index_copy(3, place, new[:, None, None].expand(-1, 5, 2, -1, -1))
    checks.ungated(lambda: cache.add_(1))
    total = cache.sum(3)
    checks.ungated(lambda: cache.copy_(updated))
    return [total]


def after_other_writes(cache, place, new):
    new = new[:, None, None].expand(-1, 5, 2, -1, -1)
    for work in (
        lambda: cache.mul_(2),
        lambda: cache.index_copy_(3, place, new),
        lambda: cache.index_copy_(3, 11 - place, -new),
    ):
        checks.ungated(work)
    return [new + 1]


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("step", "is_in_place"),
    [(layered, True), (swapping, False), (from_before_a_write, False), (after_other_writes, False)],
)
def test_a_cache_is_changed_in_place_where_that_is_the_same(step, is_in_place, batch, device):
    cache, new = randn(device, batch, 5, 2, 12, 4), randn(device, batch, 1, 4)
    places = [torch.tensor([at], dtype=torch.int32).to(device) for at in (0, 11, 4)]
    recording = fused(lambda *given: step(cache, *given), [places[0], new], is_tried=True)
    reference = cache.cpu().clone()
    for place in places[1:]:
        expected = step(reference, place.cpu().long(), new.cpu())
        assert_within_rounding([*recording([place, new]), cache], [*expected, reference], 1e-5)
    assert (max(loop.size for loop in loops(recording)) < cache.numel() // 10) == is_in_place


def test_a_write_in_place_waits_for_its_check(device):
    cache, new = torch.zeros(2, 40, 3, device=device), torch.ones(2, 1, 3, device=device)
    first, good, bad = (torch.tensor([at], dtype=torch.int32).to(device) for at in (0, 39, 40))
    (tape := LazyTape(tiered.run_once)).begin()
    attempt = record(lambda given: [cache.index_copy_(1, *given).sum(1)], [first, new], [cache], tape=tape)
    tape.run_pending()
    recording = attempt.finish(FUSED_LIST.build)
    assert max(loop.size for loop in loops(recording)) <= 6
    assert recording([good, new * 2])[0].tolist() == [[3] * 3] * 2
    with pytest.raises(IndexError):
        recording([bad, new * 5])[0].cpu()
    assert cache.sum().item() == 18
