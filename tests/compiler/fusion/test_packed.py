"""Our matmul in float16 arithmetic is nearly as accurate as that in float32, over all of float16's range."""

import random

import keras
import numpy as np
import pytest
import torch

import keras_dml
from keras_dml import caches
from keras_dml.compiler.record.recording import record
from keras_dml.d3d12.com import ComError
from keras_dml.executors import autotune, half_precision
from keras_dml.executors.command_list import programs
from keras_dml.executors.command_list.executor import CommandList
from keras_dml.executors.tiers import FUSED_LIST
from keras_dml.kernels.codegen import packed
from keras_dml.kernels.dxil.bitcode import HALF
from keras_dml.kernels.dxil.builder import Scalar
from keras_dml.kernels.ir.program import FusedKernel
from keras_dml.primitives import linear
from keras_dml.runtime import queues
from tests.compiler.fusion.comparing import as_on, assert_within_rounding, check, fused, use_target
from tests.compiler.fusion.test_matmuls import whole
from tests.compiler.fusion.test_tiles import convolved
from tests.compiler.steps import forget_kernels


@pytest.fixture(autouse=True)
def none_is_small(device, monkeypatch):
    if not queues.of(device).has_float16():
        pytest.skip("the adapter has no float16 arithmetic")
    monkeypatch.setattr(linear, "FEW_TERMS", 0)


def in_half(site):
    return site.packed


def packed_in(graph):
    loops = [x.op.program.loops[0] for x in graph.instructions if isinstance(x.op, FusedKernel)]
    return [x for x in loops if getattr(x, "packed", None)]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def error(found, exact):
    return ((found.cpu().double() - exact).norm() / exact.norm()).item()


def test_tails_transposes_an_epilogue_and_special_values(device):
    a, b = whole(device, 150, 37, dtype=torch.float16), whole(device, 37, 70, dtype=torch.float16)
    a[149, 36], a[3, 0], b[5, 69] = torch.nan, torch.inf, -torch.inf
    recording = check(lambda a, b: [(a @ b + 1).relu(), b.T @ a.T], a, b, choose=in_half, is_tried=True)
    assert len(packed_in(recording.executable.graph)) == 2


@pytest.mark.parametrize("terms", [48, 6000])
def test_its_error_is_a_few_roundings_at_any_size_of_the_numbers(terms, device):
    a, b = normal(16, terms), normal(terms, 32)
    recording = fused(lambda a, b: [a @ b], [a.half().to(device), b.half().to(device)], in_half, is_tried=True)
    errors = {}
    for exponent in range(-22, 14, 2):  # Of the result. Below -14 it is subnormal.
        for lopsided in (1, 64):
            scale = (2.0**exponent / terms**0.5) ** 0.5
            x, y = (a * scale * lopsided).half(), (b * scale / lopsided).half()
            exact = x.double() @ y.double()
            errors[exponent, lopsided] = error(recording([x.to(device), y.to(device)])[0], exact)
            assert errors[exponent, lopsided] < 1e-3 + 3 * error(exact.half(), exact) * (exponent < -14)
    exact = a.half().double() @ b.half().double()
    assert errors[0, 1] > 2 * error(exact.half(), exact)  # So it has not fallen back to float32.


def test_a_long_sum_does_not_stop_growing(device):
    """In float16, 2048 + 1 is 2048."""
    a = torch.ones(3, 3000, dtype=torch.float16, device=device)
    assert fused(lambda a: [a @ a.T], [a], in_half)([a])[0].tolist() == [[3000] * 3] * 3


def test_products_that_overflow_and_then_cancel_give_the_right_sum(device):
    a, b = whole(device, 140, 40, dtype=torch.float16), whole(device, 40, 20, dtype=torch.float16)
    a[:, 20:22] = 0
    a[135, 20:22], b[20], b[21] = 512, 1024, -1024
    (found,) = fused(lambda a, b: [a @ b], [a, b], in_half)([a, b])
    assert torch.equal(found.cpu(), (a.cpu().double() @ b.cpu().double()).half())


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(100, 200, 25))])
def test_random_convolutions_and_their_gradients(first, device, monkeypatch):
    found = []
    for seed in range(first, first + (25 if first else 2)):
        rng = random.Random(seed)
        as_on(monkeypatch, rng.choice(["amd", "intel"]))
        size, stride, padding = ([rng.choice(each) for _ in range(2)] for each in ([1, 2, 3, 3], [1, 1, 2], [0, 1]))
        groups, transposed = rng.choice([1, 1, 1, 2]), rng.random() < 0.3
        inputs, outputs = (rng.choice([3, 16, 24, 64, 80, 130]) for _ in range(2))
        geometry = stride, padding, [rng.choice([1, 1, 2])] * 2, transposed, [0, 0], groups
        x = whole(device, rng.randint(1, 3), inputs * groups, rng.randint(7, 14), rng.randint(7, 14)).half()
        shape = (outputs, inputs * groups) if transposed else (inputs, outputs * groups)
        weight = whole(device, *size, *shape).half()
        attempt = record(lambda given, w=weight, g=geometry: list(convolved(*given, w, *g)), [x.flip(0)], [weight])
        recording = attempt.finish(FUSED_LIST.choosing(in_half).build)
        assert_within_rounding(recording([x]), convolved(x, weight, *geometry), note=f"seed {seed}")
        found += packed_in(recording.executable.graph)
    assert found


class TestChoosing:
    @pytest.fixture
    def timed(self, monkeypatch, tmp_path):
        """Takes the packed kernel's time, where that of all others is 1. Gives the graphs that are timed."""
        monkeypatch.setenv(caches.VARIABLE, str(tmp_path))
        monkeypatch.setattr(autotune, "_MANY", 0)
        monkeypatch.setattr(half_precision, "_packs_accurately", {})
        use_target(monkeypatch, has_vendor=True)
        graphs = []

        def set_time(time):
            def seconds(made):
                graphs.append(made.graph)
                return 1e-3 * (time if packed_in(made.graph) else 1)

            monkeypatch.setattr(CommandList, "seconds", seconds)
            return graphs

        return set_time

    @pytest.fixture
    def own_shaders(self, monkeypatch, timed):
        """Lets a test spoil the code generator: it shares no shader with others. The packed kernel is the fastest."""
        monkeypatch.setattr(programs, "_pipelines", type(programs._pipelines)())
        forget_kernels(monkeypatch)
        timed(0.5)

    @staticmethod
    def chosen(device, dtype=torch.float16):
        return packed_in(check(lambda x: [x @ x.T], whole(device, 12, 24, dtype=dtype)).executable.graph)

    def test_it_is_chosen_if_it_is_the_fastest_and_only_its_timing_is_unguarded(self, device, timed, own_shaders):
        graphs = timed(0.5)
        assert [x.packed.is_guarded for x in self.chosen(device)] == [True]
        assert [x.packed.is_guarded for graph in graphs for x in packed_in(graph)] == [False]
        timed(2)
        assert self.chosen(device)  # From the cache.
        assert not self.chosen(device, torch.float32)

    def test_it_is_not_chosen_if_it_is_no_faster(self, device, timed):
        timed(0.97)
        assert not self.chosen(device)

    def test_it_is_not_chosen_if_the_driver_flushes_subnormal_halves(self, device, own_shaders, monkeypatch):
        times_plus = Scalar.times_plus

        def flushing(self, *others):
            x = times_plus(self, *others)
            return x.where(x.op("gt", 2**-14) | x.op("lt", -(2**-14)), 0) if x.value.type == HALF else x

        monkeypatch.setattr(Scalar, "times_plus", flushing)
        assert not self.chosen(device)

    def test_it_is_not_chosen_if_an_overflow_goes_unseen(self, device, own_shaders, monkeypatch):
        monkeypatch.setattr(packed, "_any_overflows", lambda shader, *_: shader.thread().constant(0))
        assert not self.chosen(device)

    def test_a_driver_that_refuses_it_leaves_the_other_kernels(self, device, own_shaders, monkeypatch):
        pipeline = programs.Pipeline

        def refusing(queue, code, signature):
            if b"\x62\0\5\0" in code[code.index(b"DXIL") :][:12]:  # Shader model 6.2.
                raise ComError("E_INVALIDARG")
            return pipeline(queue, code, signature)

        monkeypatch.setattr(programs, "Pipeline", refusing)
        assert not self.chosen(device)

    def test_a_model_trains_with_it_as_without(self, device, timed, monkeypatch):
        def losses(jit_compile):
            keras.utils.set_random_seed(0)
            half = {"dtype": "mixed_float16", "activation": "relu"}
            layers = [keras.layers.Conv2D(16, 3, **half), keras.layers.Flatten(dtype="mixed_float16")]
            model = keras.Sequential([keras.Input((6, 6, 4)), *layers, keras.layers.Dense(3, dtype="mixed_float16")])
            scaling = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.02), 2.0**22)  # It overflows at first.
            model.compile(scaling, "mse", jit_compile=jit_compile)
            x, y = normal(12, 6, 6, 4).numpy(), normal(12, 3).numpy()
            return [model.train_on_batch(x, y) for _ in range(16)], float(model.optimizer.dynamic_scale)

        graphs = timed(0.5)
        monkeypatch.setenv("KERAS_DML_EXECUTOR", "fused")
        with keras_dml.track() as report:
            (found, scale), (expected, eager_scale) = losses(True), losses(False)
        assert set(report.executors.values()) == {"fused list"} and sum(map(bool, map(packed_in, graphs))) >= 4
        assert scale == eager_scale < 2**20
        np.testing.assert_allclose(found, expected, 4e-3)
