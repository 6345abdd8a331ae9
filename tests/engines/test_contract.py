"""What the rest of the package relies on in any engine. Nothing here knows which one runs."""

import pytest
import torch

import keras_dml
from keras_dml import engines, software
from keras_dml.d3d12.commands import Commands, Dispatch
from keras_dml.d3d12.descriptions import Layout, Operator
from keras_dml.d3d12.directml import Compiler
from keras_dml.dispatch import registry
from keras_dml.engines.base import LOCK
from keras_dml.primitives.base import BY_KERNEL
from keras_dml.runtime import native, queues

aten = torch.ops.aten
IDENTITY = 1  # DML_OPERATOR_ELEMENT_WISE_IDENTITY


@pytest.fixture
def engine(device):
    return engines.current()


@pytest.fixture
def exp_on_cpu():
    keras_dml.force_cpu("exp")
    yield
    keras_dml.force_cpu("exp", enabled=False)


def overlap(a, b):
    return a.resource == b.resource and a.offset < b.offset + b.size and b.offset < a.offset + a.size


def test_opening_an_adapter_again_gives_its_name_and_keeps_its_tensors(engine, device):
    x = torch.arange(4.0).to(device)
    assert engine.adapter_count() > device.index
    assert engine.open(device.index) == keras_dml.list_devices()[device.index].name
    assert x.tolist() == [0, 1, 2, 3]


def test_the_target_has_sizes_that_the_compiler_can_use(engine, device):
    target = engine.target(device)
    assert target.max_buffer_bytes >= 4 << 27  # Direct3D promises a view of 2^27 elements.
    assert min(target.threads, target.matmul_groups, target.cached_elements) > 0
    areas = [tile.rows * tile.columns for tile in target.tiles]
    assert areas and areas == sorted(areas)


def test_the_identity_is_the_same_in_another_process(engine, run_python):
    code = """
        import keras_dml
        keras_dml.current_device()
        print(keras_dml.engines.current().identity())
    """
    assert run_python(code).stdout.strip() == engine.identity() != ""


def test_the_dispatcher_reaches_our_entry_for_a_primitive_and_execute_does_not(engine, device, exp_on_cpu):
    assert aten.exp.out in BY_KERNEL
    host = torch.arange(4.0)
    x = host.to(device)
    out = torch.zeros_like(x)
    with keras_dml.track() as direct:
        engine.execute(aten.exp.out, (x,), {"out": out})
        expected = torch.exp(host, out=torch.empty(4))
    torch.testing.assert_close(out.cpu(), expected)
    with keras_dml.track() as dispatched:
        torch.exp(x, out=out)
    assert direct.fallbacks == []
    assert [row.operator for row in dispatched.fallbacks] == ["aten::exp.out"]


def test_every_primitive_has_our_entry_or_is_the_engines_own(engine):
    primitives = {op for op in BY_KERNEL if op.namespace == "aten" and native.has_kernel(op, native.DML)}
    assert primitives - registry.ENTRIES.keys() - registry.KERNELS.keys() <= engine.own_operators


def test_a_region_is_the_whole_buffer_and_no_other(engine, device):
    x = torch.ones(4, 6, device=device)
    other = torch.ones(4, 6, device=device)
    with LOCK:
        region = engine.region(x)
        assert region.size >= x.nbytes
        assert engine.region(x.t()) == engine.region(x[:2]) == region
        assert not overlap(engine.region(other), region)


def test_a_list_runs_in_order_with_eager_work(engine, device):
    engine.require_lists()
    x = torch.arange(8.0).to(device)
    y = torch.zeros_like(x)
    layout = Layout(torch.float32, (8,), (1,), 32)
    copy = Operator(IDENTITY, (layout, layout, None))
    with LOCK, native.raw_mode():
        queue = queues.of(device)
        kernel = Compiler(queue, engine.directml_library()).compile([copy])[copy]
        commands = Commands(queue, [[[Dispatch(kernel, [engine.region(x)], [engine.region(y)])]]])
    x.add_(1)
    with LOCK, native.raw_mode():
        commands.run()
    x.zero_()
    assert (y * 2).tolist() == [2, 4, 6, 8, 10, 12, 14, 16]


def test_the_memory_figures_count_a_tensor_or_say_that_they_cannot(engine, device):
    x = torch.ones(1 << 22, device=device)
    stats = engine.memory_stats(device.index)
    assert stats.keys() == {"allocated", "reserved", "budget", "total"}
    assert all(size is None or size >= x.nbytes for size in (*stats.values(), engine.memory_limit(device.index)))
    assert stats["allocated"] is None or stats["allocated"] <= stats["reserved"]


def test_trimming_keeps_the_live_tensors(engine, device):
    kept = [torch.full((1000,), float(number), device=device) for number in range(6)][::2]
    assert not engine.is_lost(device)
    engine.trim(device)
    torch.full((1000,), 9.0, device=device)
    assert [x.unique().tolist() for x in map(torch.Tensor.cpu, kept)] == [[0], [2], [4]]


def test_a_failed_read_back_raises_and_the_next_one_works(engine, device):
    x = torch.arange(3.0).to(device)
    with pytest.raises(KeyboardInterrupt), engine.reading():
        raise KeyboardInterrupt
    assert x.tolist() == [0, 1, 2]


def test_a_dry_run_is_reported(engine, counters):
    assert not engine.is_dry_run()
    software.skip_kernels(True)
    try:
        assert engine.is_dry_run()
    finally:
        software.skip_kernels(False)


def test_a_removed_adapter_is_lost(run_python, counters):
    run_python("""
        import keras_dml
        from keras_dml import engines, software
        device = keras_dml.current_device()
        assert not engines.current().is_lost(device)
        software.remove_device()
        assert engines.current().is_lost(device)
    """)
