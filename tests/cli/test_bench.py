"""`keras-dml bench`, and the chart of its results."""

import dataclasses
import json
import math
import os
import runpy
import sys
from pathlib import Path

import pytest

import keras_dml
from keras_dml import engines, software
from keras_dml.cli import bench as command
from keras_dml.cli import main
from keras_dml.cli.bench import measure, memory, models, processes, tables
from keras_dml.cli.bench.processes import run_job
from keras_dml.cli.bench.records import BenchReport, Job, Result

REPORT = BenchReport(
    "Radeon RX 7600",
    "full",
    dry=False,
    results=[
        Result("mlp", "plugin", "ok", device="privateuseone:0", step_ms=20.0, first_step_ms=1500.0, loss=2.3),
        Result("mlp", "plain", "ok", device="privateuseone:0", step_ms=30.0),
        Result("mlp", "cpu", "ok", device="cpu", step_ms=10.0),
        Result("gpt", "plugin", "ok", device="privateuseone:0", step_ms=50.0),
        Result("gpt", "plain", "timed out", "no result in 120 s"),
        Result("gpt", "cpu", "ok", device="cpu", step_ms=1600.0),
    ],
)
REAL_PARAMETERS = {
    "resnet50": 23_792_612,
    "mobilenet": 2_386_084,
    "efficientnet": 4_177_671,
    "resnet50_predict": 23_792_612,
    "unet": 1_931_299,
    "bert": 108_496_898,
    "bilstm": 2_757_890,
    "vit": 1_235_428,
    "vae": 152_913,
    "agent": 18_180,
    "own_loop": 104_778,
    "gpt2_generate": 124_439_808,
}
CPU_JOB = Job("mlp", "cpu", "small", dry=False, adapter=None, software=False)


@pytest.fixture
def bench(device, capsys):
    """Runs the command on small models, and gives its exit status, stdout and stderr."""

    def bench(*arguments):
        status = main(["bench", "--size", "small", "--timeout", "600", "--device", str(device), *arguments])
        return status, *capsys.readouterr()

    return bench


def test_modes_run_side_by_side_each_on_its_device(bench, device, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # Which lacks the progress bar's characters.
    status, out, errors = bench("--only", "mlp", "--modes", "plugin,plain", "cpu", "--json")
    assert status == 0, errors
    report = json.loads(out)
    plugin, plain, cpu = report["results"]
    assert report["adapter"] == keras_dml.list_devices()[device.index].name
    assert [result["mode"] for result in (plugin, plain, cpu)] == ["plugin", "plain", "cpu"]
    if engines.current().name == "torch-directml":
        on_adapter = [plugin, plain]
        assert plain["loss"] == pytest.approx(cpu["loss"], rel=1e-3)
    else:
        on_adapter = [plugin]
        assert "mlp plain: absent (it times torch-directml alone, which needs torch 2.4.1)" in errors
    assert {result["device"] for result in on_adapter} == {str(device)} and cpu["device"] == "cpu"
    assert all(result["step_ms"] > 0 and result["first_step_ms"] > 0 for result in (*on_adapter, cpu))
    assert plugin["loss"] == pytest.approx(cpu["loss"], rel=0.2)  # Its dropout masks are its own.
    assert cpu["dispatches"] is cpu["executors"] is plain["executors"] is plugin["profile"] is None
    if software.counters() is not None:
        assert all(result["dispatches"] > 10 and result["peak_bytes"] > 0 for result in on_adapter)
    assert "[1/1] mlp plain: " in errors
    assert "beats the CPU on" in errors


def test_a_dry_run_counts_and_gives_no_verdict(bench, counters):
    status, out, errors = bench("--only", "mlp", "--modes", "eager", "--dry")
    assert status == 0, errors
    assert "dispatches" in out
    assert "Kernels were skipped" in out
    assert "loss" not in out
    assert out.splitlines()[2].split()[3] == "eager"  # Its executor.


def test_the_profile_is_printed_and_in_the_json(bench):
    status, out, errors = bench("--only", "mlp", "--modes", "plugin", "--profile", "--json")
    assert status == 0, errors
    (result,) = json.loads(out)["results"]
    assert result["step_ms"] > 0
    assert result["profile"]["steps"] == models.SIZES["small"].steps
    assert any("mm" in kernel["operator"] for kernel in result["profile"]["kernels"])
    assert f"mlp plugin, by kernel:\n{result['profile_text']}" in errors
    assert list(result["executors"].values()) == ["command list"]
    assert f"{result['device']}  command list" in errors


def test_a_profile_needs_the_plugin(bench):
    status, _, errors = bench("--modes", "cpu", "--profile")
    assert status == 2
    assert "Add plugin or half to --modes" in errors


@pytest.mark.full
def test_the_times_outlive_a_profile_that_fails(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import keras_dml.profiling as module; del module.profile")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2]), *sys.path]))
    result = run_job(dataclasses.replace(CPU_JOB, model="agent", profile=True), sys.executable, 600)
    assert result.step_ms > 0
    assert result.loss is None
    assert "agent cpu: no profile (exit status 1: " in tables.render(BenchReport(None, "small", False, [result]))


def test_a_model_that_does_not_fit_is_out_of_memory(bench, counters, monkeypatch):
    monkeypatch.setenv("SOFTDML_TILED", "0")
    monkeypatch.setenv("SOFTDML_MEMORY_MB", "32")
    status, out, _ = bench("--only", "unet", "--modes", "plugin", "--size", "full", "--dry")
    assert status == 1
    assert "unet plugin: out of memory (DirectML out of memory. " in out
    assert "--size small needs far less" in out


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (RuntimeError("In Dense.call().\n\n\x1b[1mCUDA out of memory.\x1b[0m\n\nArguments"), "CUDA out of memory."),
        (RuntimeError("RESOURCE_EXHAUSTED: 9 bytes"), "RESOURCE_EXHAUSTED: 9 bytes"),
        (RuntimeError("-2147024882"), "out of memory, 0x8007000E"),
        (MemoryError(), "the host has too little"),
        (RuntimeError("unsupported memory format"), None),
    ],
)
def test_each_library_has_its_words_for_out_of_memory(error, reason):
    assert memory.shortage(error) == reason


def test_without_counters_the_peak_is_what_is_reserved(device, monkeypatch):
    monkeypatch.setattr(software, "counters", lambda: None)
    job = dataclasses.replace(CPU_JOB, mode="plugin", adapter=device.index)
    keras_dml.synchronize()
    assert memory.peak(job) == keras_dml.memory_stats()["reserved"]
    assert memory.peak(CPU_JOB) is None


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        ([], ["mlp", "convnet", "resnet20", "encoder", "gpt", "lstm"]),
        (["resnet"], ["resnet20", "resnet50", "resnet50_predict"]),
        (["ResNet50"], ["resnet50"]),
        (["'lstm, (gpt|ml)'", "vit"], ["mlp", "gpt", "lstm", "vit", "gpt2_generate"]),
        ([" Real"], models.MODELS[6:]),
        (["all", "mlp"], models.MODELS),
    ],
)
def test_choosing_models(bench, monkeypatch, only, expected):
    monkeypatch.setattr(command, "run_job", lambda job, *_: Result(job.model, job.mode, "ok", step_ms=1.0))
    _, out, _ = bench(*["--only", *only] * bool(only), "--modes", "'CPU'", "--size", "Small", "--json")
    assert [result["model"] for result in json.loads(out)["results"]] == expected


def test_a_mode_that_times_out_is_reported_and_the_rest_go_on(bench):
    status, out, _ = bench("--only", "MLP,lstm", "--modes", "plugin", "--timeout", "0.01", "--json")
    assert status == 1
    assert [(result["model"], result["status"]) for result in json.loads(out)["results"]] == [
        ("mlp", "timed out"),
        ("lstm", "timed out"),
    ]


def test_cuda_and_jax_can_have_another_environment(bench, monkeypatch, tmp_path):
    seen = tmp_path / "environment.json"
    (tmp_path / "sitecustomize.py").write_text(
        "import json, os, sys; sys.modules['jax'] = sys.modules['platformdirs'] = None\n"
        f"json.dump(dict(os.environ), open({str(seen)!r}, 'w'))",
        encoding="utf-8",
    )
    monkeypatch.setenv("CUDA_PYTHONPATH", str(tmp_path))
    status, out, _ = bench("--modes", "jax")
    assert status == 1
    assert out.count("absent (JAX is not installed)") == 1
    names = ("NVIDIA_TF32_OVERRIDE", "JAX_DEFAULT_MATMUL_PRECISION", "XLA_PYTHON_CLIENT_PREALLOCATE")
    assert list(map(json.loads(seen.read_bytes()).get, names)) == ["0", "highest", "false"]

    _, out, _ = bench("--only", "mlp", "--modes", "cuda", "--cuda-python", str(tmp_path / "no-python"))
    assert "cannot start" in out


def test_a_loop_in_torch_does_not_apply_to_jax(bench, monkeypatch, tmp_path):
    (tmp_path / "jax.py").touch()
    monkeypatch.setenv("CUDA_PYTHONPATH", str(tmp_path))
    assert "own_loop jax: not applicable" in bench("--only", "own_loop", "--modes", "jax")[1]


def test_a_failure_shows_its_exception():
    result = run_job(dataclasses.replace(CPU_JOB, mode="plugin"), sys.executable, 600)
    assert (result.status, result.error) == ("failed", "exit status 1: AssertionError")
    assert "Traceback" in result.log


@pytest.mark.parametrize(("choice", "message"), [("cpu", "--modes cpu"), ("99", "There is no adapter 99")])
def test_the_device_must_be_an_adapter(bench, choice, message):
    status, out, errors = bench("--device", choice)
    assert (status, out) == (1, "")
    assert message in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "vgg"], "matches none of mlp, convnet"),
        (["--only", "("], "not a regular expression"),
        (["--modes", "tpu"], "not among plugin, eager"),
        (["--timeout", "0"], "not a number of seconds"),
        (["--timeout", "soon"], "not a number of seconds"),
    ],
)
def test_bad_arguments(bench, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        bench(*arguments)
    assert message in capsys.readouterr().err


@pytest.mark.keras
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("mlp", 1_863_690),
        ("convnet", 34_826),
        ("resnet20", 273_754),
        ("encoder", 5_209_610),
        ("gpt", 7_263_040),
        ("lstm", 2_246_410),
    ],
)
def test_the_published_models_keep_their_size(name, parameters):
    import keras

    with keras.device("cpu"):
        full, small = (models.build(name, models.SIZES[size]) for size in ("full", "small"))
        assert small.model(small.x[:2]).shape[:-1] == small.y[:2].shape
    assert full.model.count_params() == parameters
    assert len(full.x) == len(full.y) == 30 * full.batch
    assert list(map(type, small.model.layers)) == list(map(type, full.model.layers))


@pytest.mark.full
@pytest.mark.keras
@pytest.mark.parametrize(("name", "parameters"), REAL_PARAMETERS.items())
def test_a_real_model_keeps_its_size_and_runs_small(name, parameters):
    import keras

    with keras.device("cpu"):
        full = models.build(name, models.SIZES["full"])
        if not full.model.built:
            full.model(full.x[:1])
    assert full.model.count_params() == parameters
    assert len(full.x) == 30 * full.batch
    small = models.build(name, models.SIZES["small"])
    assert math.isfinite(models.LOOPS[name](small.first(1)))
    assert list(map(type, small.model._flatten_layers())) == list(map(type, full.model._flatten_layers()))


@pytest.mark.keras
@pytest.mark.parametrize(("name", "has_bar"), [("mlp", True), ("vae", True), ("own_loop", False)])
def test_a_loop_trains_once_on_each_batch(name, has_bar, capsys):
    work = models.build(name, models.SIZES["small"])
    assert models.LOOPS[name](work.first(3)) > 0
    assert int(work.model.optimizer.iterations.numpy()) == 3
    assert ("3/3" in capsys.readouterr().out) == has_bar


@pytest.mark.keras
@pytest.mark.parametrize(("name", "is_custom"), [("vit", True), ("vae", True), ("unet", False)])
def test_the_custom_classes_count_as_a_users(name, is_custom):
    from keras_dml.jit.guards import Snapshot

    assert bool(Snapshot(models.build(name, models.SIZES["small"]).model).user_code) == is_custom


@pytest.mark.keras
def test_predicting_and_calling_read_every_row(capsys):
    work = models.build("agent", models.SIZES["small"]).first(2)
    outputs = work.model.predict_on_batch(work.x)
    assert models.LOOPS["agent"](work) == pytest.approx(outputs[:, 0].sum(), abs=1e-4)
    assert models.LOOPS["resnet50_predict"](work) == pytest.approx(outputs.mean(), abs=1e-4)
    assert "2/2" in capsys.readouterr().out


def test_the_table_says_whether_the_adapter_beats_the_cpu():
    text = tables.render(REPORT)
    assert text.splitlines()[-5:] == [
        "ms a step  plugin      plain      cpu  plugin against cpu",
        "mlp          20.0       30.0     10.0         2.0x slower",
        "gpt          50.0  timed out  1,600.0        32.0x faster",
        "",
        "Radeon RX 7600 beats the CPU on 1 of 2 models. Overall it is 4.0x faster (geometric mean).",
    ]
    assert "gpt plain: timed out (no result in 120 s)" in text
    assert "dispatches" not in text
    assert "faster" not in tables.render(dataclasses.replace(REPORT, dry=True))


def test_the_chart_has_a_bar_for_each_time(tmp_path):
    pytest.importorskip("matplotlib")
    chart = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "chart.py"))
    figure = chart["draw"](json.loads(json.dumps(REPORT.to_json())))
    assert [[bar.get_width() for bar in axes.patches] for axes in figure.axes] == [[20, 30, 10], [50, 0, 1600]]
    assert [text.get_text() for text in figure.axes[1].texts] == ["50.0", "timed out", "1,600"]
    figure.savefig(tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_the_chart_of_every_model_has_no_text_over_another():
    pytest.importorskip("matplotlib")
    chart = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "chart.py"))
    outcomes = [("plugin", "ok"), ("cuda", "ok"), ("jax", "out of memory")]
    results = [Result(model, *outcome) for model in models.MODELS for outcome in outcomes]
    results[0] = dataclasses.replace(results[0], peak_bytes=9866 << 20)
    figure = chart["draw"](dataclasses.replace(REPORT, results=results).to_json(), memory=True)
    assert [text.get_text() for text in figure.axes[0].texts] == ["9,866", "not measured", "out of memory"]
    figure.draw_without_rendering()
    boxes = [axes.get_tightbbox() for axes in figure.axes]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * len(models.MODELS)


def test_the_start_is_timed_from_empty_caches_and_then_from_those(bench, monkeypatch):
    def child(code, arguments, variables, *rest):
        folder = Path(variables["KERAS_DML_CACHE"])
        found.append(any(folder.iterdir()))
        (folder / "left").touch()
        return run_python(code, arguments, variables, *rest)

    found, run_python = [], processes.run_python
    monkeypatch.setattr(processes, "run_python", child)
    status, out, errors = bench("--only", "mlp", "--modes", "cpu", "--start", "--json")
    (result,) = json.loads(out)["results"]
    assert (status, found) == (0, [False, True]) and "30 steps, s  steady after, s  if warm, s" in errors
    assert all(0 <= result[name] < 600 for name in ("first_steps_s", "steady_s", "warm_steady_s"))


def test_steps_are_steady_from_the_first_whole_epoch_near_the_median():
    log = [measure._Epoch(*each) for each in [(1, 5.0), (1, 0.1), (10, 3.0), (10, 1.2), (10, 4.0), (10, 1.0)]]
    assert measure._until_steady(log, 0.1) == pytest.approx(8.1)
