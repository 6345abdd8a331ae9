"""What can be seen of data parallelism without a second worker."""

import os

import keras
import pytest
import torch

import keras_dml
from keras_dml import cli, reporting
from keras_dml.compiler.record.recording import record
from keras_dml.executors.tiers import COMMAND_LIST, FUSED_LIST
from keras_dml.parallel import buckets, job, launching
from keras_dml.runtime import adapters


@pytest.fixture
def group():
    with launching.store_folder() as folder:
        store = torch.distributed.FileStore(os.path.join(folder, "store"), 1)
        torch.distributed.init_process_group(store=store, rank=0, world_size=1)
        yield
        torch.distributed.destroy_process_group()


@pytest.mark.unpoisoned
@pytest.mark.parametrize("tier", [COMMAND_LIST, FUSED_LIST], ids=lambda tier: tier.name)
def test_buckets_leave_while_the_backward_pass_goes_on(tier, device, group, monkeypatch):
    monkeypatch.setattr(buckets, "_BUCKET", 200 * 200)
    weights = [(torch.randn(200, 200) / 14).to(device).requires_grad_() for _ in range(4)]
    exchange, share = buckets.Buckets(weights, ""), torch.tensor(0.5).to(device)

    def step(inputs):
        (x,) = inputs
        for weight in weights:
            x, weight.grad = (x @ weight).tanh(), None
        x.sum().backward()
        return [each + 0 for each in exchange.summed([weight.grad for weight in weights], share)]

    batches = torch.randn(2, 200, 200).to(device)
    recording = record(step, [batches[0].clone()], weights).finish(tier.build)
    names = [each.name for each in recording.executable.graph.instructions if each.name in ("mm", "send", "receive")]
    assert names[4:] == [*["mm", "send", "mm"] * 3, "mm", "send", *["receive"] * 4]
    found = recording([batches[1].clone()])
    step([batches[1]])
    torch.testing.assert_close(found, [weight.grad / 2 for weight in weights], rtol=1e-4, atol=1e-4)


@pytest.mark.keras
def test_several_adapters_in_one_process_are_not_silently_one(monkeypatch):
    monkeypatch.setattr(reporting, "_warned", set())
    parallel = keras.distribution.DataParallel(devices=["gpu:0", "gpu:1"])
    with pytest.warns(UserWarning, match=r"one process trains on one adapter.*--workers 2"), parallel.scope():
        assert keras.distribution.distribution() is parallel


@pytest.mark.keras
def test_model_parallel_is_refused():
    layout = keras.distribution.LayoutMap(keras.distribution.DeviceMesh((1, 1), ["batch", "model"], ["gpu:0"]))
    with pytest.raises(NotImplementedError, match=r"ModelParallel does not work on DirectML. Use DataParallel"):
        keras.distribution.set_distribution(keras.distribution.ModelParallel(layout_map=layout))
    assert keras.distribution.distribution() is None


def test_more_workers_than_adapters(capsys):
    assert cli.main(["run", "--device", "auto", "--workers", f" '{keras_dml.device_count() + 1}'", __file__]) == 1
    assert "needs as many adapters" in capsys.readouterr().err


@pytest.mark.parametrize("count", ["0", "-1", "two", "1.5"])
def test_a_bad_number_of_workers(count, capsys):
    with pytest.raises(SystemExit):
        cli.main(["run", f"--workers={count}", __file__])
    assert "is not a number of workers" in capsys.readouterr().err


def test_a_worker_takes_the_adapter_of_its_local_rank(monkeypatch):
    for rank in range(4):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        assert adapters.best() == (adapters.gpus() * 4)[rank]


def test_the_time_limit(monkeypatch):
    for text, seconds in (("", 600), (' "30" ', 30), ("1.5", 1.5)):
        monkeypatch.setenv(job.VARIABLE, text)
        assert job.timeout().total_seconds() == seconds
    for text in ("soon", "0", "nan", "1e99"):
        monkeypatch.setenv(job.VARIABLE, text)
        with pytest.raises(ValueError, match="must be a number of seconds"):
            job.timeout()
