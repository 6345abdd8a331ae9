"""`torch.cuda` itself, mixed precision, and what is refused."""

import gc
import math
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.utils.cpp_extension

import keras_dml

deprecated = pytest.mark.filterwarnings("ignore::FutureWarning")


def snapshot():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(("torch", "multiprocessing"))]
    owners = [*modules, torch.Tensor, torch.autocast, torch.amp.GradScaler, torch.nn.DataParallel, torch.cuda.CUDAGraph]
    return {(id(owner), name): x for owner in owners for name, x in vars(owner).items() if callable(x)}


def test_it_is_opt_in_and_reversible(device):
    assert torch.cuda.is_available.__module__ == "torch.cuda" and torch.device("cuda").type == "cuda"
    with keras_dml.redirect_cuda():  # Loads what it needs.
        pass
    before = snapshot()
    keras_dml.redirect_cuda()
    with keras_dml.redirect_cuda():
        imported = torch.zeros
        with keras_dml.redirect_cuda(False):
            assert torch.device("cuda").type == "cuda"
    assert torch.ones(1).cuda().device == device
    keras_dml.redirect_cuda(False)
    after = snapshot()
    assert after.keys() == before.keys() and all(after[key] is before[key] for key in before)
    with pytest.raises(RuntimeError, match="dml"):
        imported(1, device="dml")
    with pytest.raises(TypeError, match="use_device"):
        keras_dml.redirect_cuda("radeon")


def test_devices(redirected, device):
    name = keras_dml.list_devices()[device.index].name
    assert torch.cuda.is_available() and not torch.cuda.is_bf16_supported()
    assert (torch.cuda.device_count(), torch.cuda.current_device()) == (keras_dml.device_count(), device.index)
    for each in (None, device.index, "cuda", device):
        assert torch.cuda.get_device_name(each) == torch.cuda.get_device_properties(each).name == name
        assert torch.cuda.get_device_capability(each) == (0, 0)
    with pytest.raises(keras_dml.DeviceError, match="no adapter 99"):
        torch.cuda.set_device(99)
    with pytest.raises(ValueError, match="Expected a cuda device"):
        torch.ones(1).cuda("cpu")


def test_the_current_device(redirected, device, other):
    def switch():
        torch.cuda.set_device(other)
        return torch.ones(1).cuda().device.index

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(switch).result() == other
    with torch.cuda.device_of(torch.ones(1).cuda(other)):
        assert torch.cuda.current_device() == other
    assert torch.cuda.current_device() == device.index
    assert switch() == torch.cuda.current_device() == keras_dml.current_device().index == other


def test_the_cpu_can_stand_for_cuda(redirected):
    keras_dml.use_device("cpu")
    x = torch.ones(2, 2, device="cuda:0").cuda()
    with torch.autocast("cuda"), keras_dml.autocast():
        assert (x.device, (x @ x).dtype, torch.cuda.device_count()) == (torch.device("cpu"), torch.float32, 1)
    with pytest.warns(UserWarning, match="NaN"):
        assert math.isnan(torch.cuda.memory_allocated() / 2**20)


def test_data_parallel_with_only_the_cpu_chosen(run_python):
    run_python(
        """
        import keras_dml, torch

        keras_dml.redirect_cuda()
        assert torch.nn.DataParallel(torch.nn.Linear(1, 1)).cuda()(torch.ones(2, 1).cuda()).is_cpu
        """,
        {"KERAS_DML_DEVICE": "cpu"},
    )


@pytest.mark.filterwarnings("ignore::keras_dml.FallbackWarning")
def test_seeds(redirected):
    def draw(**options):
        return torch.rand(3, device="cuda", **options).tolist()

    for seed in (torch.cuda.manual_seed, torch.cuda.manual_seed_all, torch.manual_seed):
        assert (seed(1), draw())[1] == (seed(1), draw())[1] != (seed(2), draw())[1]
    for state in (torch.cuda.get_rng_state(), torch.arange(16).byte()):  # The second is of the size of CUDA's.
        assert (torch.cuda.set_rng_state(state), draw()) == (torch.cuda.set_rng_state_all([state]), draw())
    with torch.random.fork_rng():
        forked = draw()
    assert draw() == forked
    generators = [torch.Generator(device="cuda").manual_seed(5) for _ in range(2)]
    assert isinstance(generators[0], torch.Generator) and draw(generator=generators[0]) == draw(generator=generators[1])


def test_events_and_streams(redirected, counters):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with pytest.raises(RuntimeError, match="recorded"):
        start.elapsed_time(end)
    stream, before = torch.cuda.Stream(), counters()
    start.record()
    with torch.cuda.stream(stream), torch.cuda.nvtx.range("work"):
        torch.ones(2).cuda().record_stream(stream)
        time.sleep(0.02)
    torch.cuda.current_stream().wait_stream(stream)
    end.record()
    torch.cuda.synchronize()
    assert (counters() - before).readbacks == 3
    assert start.elapsed_time(end) > 10 and end.query()


def test_memory(redirected):
    x = torch.empty(1 << 18, device="cuda")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    known = keras_dml.memory_stats()
    if None in known.values():
        pytest.skip("this adapter does not report all of its figures")
    assert torch.cuda.memory_allocated() == torch.cuda.memory_stats()["allocated_bytes.all.current"] >= x.nbytes
    assert torch.cuda.memory_reserved(x.device) == torch.cuda.memory.max_memory_reserved() == known["reserved"]
    free, total = torch.cuda.mem_get_info()
    assert 0 <= free < total == known["total"] == torch.cuda.get_device_properties("cuda").total_memory
    assert "allocated" in torch.cuda.memory_summary()


@pytest.mark.engine("torch-directml")
def test_the_peak_of_reserved_memory_stands_for_that_of_allocated(redirected):
    with pytest.warns(UserWarning, match="no peak"):
        np.testing.assert_equal(torch.cuda.max_memory_allocated(), torch.cuda.memory_reserved())


@pytest.mark.engine("direct3d")
def test_the_peak_of_allocated_memory(redirected):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.empty(1 << 18, device="cuda")
    assert torch.cuda.max_memory_allocated() >= before + (1 << 20) > torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() < before + (1 << 20)


@deprecated
def test_autocast_and_the_scaler(redirected, device):
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.cuda.amp.custom_fwd(cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

    x = torch.ones(2, 2).cuda()
    for region in (torch.autocast("cuda"), torch.autocast(device_type="dml"), torch.cuda.amp.autocast()):
        with region:
            assert torch.is_autocast_enabled() and torch.get_autocast_gpu_dtype() == (x @ x).dtype == torch.float16
            assert Square.apply(x.half()).dtype == torch.float32
        assert not torch.is_autocast_enabled() and (x @ x).dtype == torch.float32
    for scaler in (torch.amp.GradScaler(), torch.amp.GradScaler("cuda"), torch.cuda.amp.GradScaler()):
        assert scaler.scale(x.sum()).item() == 4 * 2**16
        scaler.update(torch.tensor(2.0).cuda())
        assert scaler.get_scale() == 2


def test_a_compiled_model_is_replayed(redirected):
    module, x = torch.nn.Linear(2, 2), torch.ones(2, 2)
    expected = module(x)
    compiled = torch.compile(module, mode="default").cuda()
    with keras_dml.track() as report:
        for _ in range(8):
            torch.testing.assert_close(compiled(x.cuda()).cpu(), expected)
    assert report.batches["Linear.forward"].replayed


def test_data_parallel_runs_the_model_as_it_is(redirected):
    module, x = torch.nn.Linear(2, 2), torch.ones(2, 2)
    expected = module(x)
    with pytest.warns(UserWarning, match="DirectML"):
        wrapped = torch.nn.DataParallel(module).cuda()
    torch.testing.assert_close(wrapped(x.cuda()).cpu(), expected)
    assert list(wrapped.state_dict()) == ["module.weight", "module.bias"]


REFUSED = {
    "NCCL": lambda _: torch.cuda.nccl.all_reduce([torch.ones(2).cuda()]),
    "custom CUDA kernel": lambda folder: torch.utils.cpp_extension.load_inline(
        "kernel", "", "__global__ void f() {}", build_directory=str(folder)
    ),
    "CUDA kernel": lambda _: torch.cuda.jiterator._create_jit_fn("template <typename T> T f(T x) { return x; }"),
    "CUDA graph": lambda _: torch.cuda.CUDAGraph(),
    "utilization": lambda _: torch.cuda.utilization(),
    "This call": lambda _: torch.cuda.current_blas_handle(),
}


@pytest.mark.parametrize("what", REFUSED)
def test_what_has_no_counterpart_says_so(redirected, what, tmp_path):
    with pytest.raises(NotImplementedError, match=f"{what}.* needs real CUDA, and has no counterpart in DirectML"):
        REFUSED[what](tmp_path)


@pytest.mark.filterwarnings("ignore:DataParallel runs")
def test_data_parallel_moves_the_inputs_of_a_module_without_parameters(redirected, device):
    assert torch.nn.DataParallel(torch.nn.ReLU())(torch.ones(2)).device == device
