"""The doctor, on a sound adapter and on one with faults put into its kernels."""

import json
import os
import re
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import keras_dml
from keras_dml import engines
from keras_dml.cli import main
from keras_dml.cli.doctor import (
    command_lists,
    installation,
    large_probes,
    loss_scaling,
    noise,
    probes,
    replay,
    training,
)
from keras_dml.cli.doctor.findings import Diagnosis, Examination, Finding
from keras_dml.d3d12 import dxcore
from keras_dml.engines import directml_files
from keras_dml.executors.interpreter import Interpreter
from keras_dml.executors.validation import self_test
from keras_dml.jit.policy import Policy
from keras_dml.runtime import errors, native
from keras_dml.runtime.native import aten
from tests.runtime.faulty import BROKEN_TILES, needs_tiles

# Python runs this at the start of the doctor's child process.
FAULTS = """
import os, torch
from keras_dml.runtime import native

execute = native.execute

def faulty(op, args, kwargs):
    if op is native.aten.erf.out:
        os._exit(77)
    if op is native.aten.cumsum.out and args[0].numel() > 100_000:
        return kwargs["out"]
    return execute(native.aten.sigmoid.out if op is native.aten.tanh.out else op, args, kwargs)

native.execute = faulty
"""


def on_start(monkeypatch, folder, code):
    (folder / "sitecustomize.py").write_text(code, encoding="utf-8")
    monkeypatch.setenv("KERAS_DML_CACHE", str(folder))
    root = os.path.dirname(keras_dml.__path__[0])
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder), root, os.environ.get("PYTHONPATH", root)]))


@pytest.fixture
def doctor(device, capsys, monkeypatch):
    if keras_dml.list_devices()[device.index].software:
        monkeypatch.setenv("KERAS_DML_DEVICE", "software")

    def run(*arguments):
        return main(["doctor", "--device", str(device.index), *arguments]), capsys.readouterr().out

    return run


def test_a_sound_adapter(doctor, device):
    status, text = doctor("--json")
    found = json.loads(text)
    (adapter,) = found["adapters"]
    assert (status, found["status"], adapter["setting"]) == (0, 0, None), text
    details = {each["name"]: each["detail"] for each in adapter["findings"] if each["ok"] and each["seconds"] >= 0}
    assert list(details) == [
        "operators",
        "sizes",
        "training",
        "command lists",
        "replay",
        "random numbers",
        "loss scaling",
    ]
    assert details["replay"].startswith("3 of 5 steps were replayed by the command list executor")
    assert not adapter["software"] or "scaled down" in details["sizes"]
    assert adapter["driver"] == dxcore.facts(adapter["name"]).driver and adapter["fallbacks"] == []
    assert adapter["memory"]["total"] == keras_dml.memory_stats()["total"] and found["seconds"] > 0
    assert json.dumps(os.path.expanduser("~") + os.sep)[1:-1] not in text
    installed = {each["name"]: each["detail"] for each in found["installation"]}
    assert {"Python", "keras", "torch", "system"} <= set(installed)
    assert installed["engine"] == engines.current().name
    assert installed["DirectML"] == directml_files.describe(engines.current().directml_library())


def test_a_wrong_operator_and_a_crash_get_a_setting_that_works(doctor, tmp_path, monkeypatch):
    on_start(monkeypatch, tmp_path, FAULTS)
    monkeypatch.setenv("KERAS_DML_CPU_OPS", "lgamma")
    status, text = doctor()
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert status == 1
    assert any(line.startswith("FAIL aten::tanh for float32[4, 8, 12, 12]") for line in lines), text
    assert any(line.startswith("FAIL aten::erf the process died with status 77") for line in lines), text
    assert any(line.startswith("FAIL aten::cumsum for float32[100003]") for line in lines), text
    assert "set KERAS_DML_CPU_OPS=lgamma,tanh,erf,cumsum" in text
    assert {"aten::tanh", "aten::erf", "aten::cumsum"} <= {line.split()[1] for line in lines if line.startswith("CPU")}
    assert any(line.startswith("ok replay not tried, since the step runs eagerly") for line in lines), text
    assert "ok training a few steps of a Keras model match the CPU, with the faulty operators on the CPU" in lines


@pytest.fixture
def fault(monkeypatch):
    """Changes what a kernel does, in replays and, unless that is turned off, in eager code."""
    monkeypatch.setenv("KERAS_DML_EXECUTOR", "python")  # A list does not go through the engine's eager kernels.

    def install(target, change, eager=True):
        execute, interpret = native.execute, Interpreter.__init__

        def faulty(op, args, kwargs):
            if op is not target:
                return execute(op, args, kwargs)
            return change(lambda op, *args, **kwargs: execute(op, args, kwargs), *args, **kwargs)

        monkeypatch.setattr(Interpreter, "__init__", lambda self, graph, *_: interpret(self, graph, faulty))
        if eager:
            monkeypatch.setattr(native, "execute", faulty)

    return install


def instead(op):
    return lambda run, *args, **kwargs: run(op, *args, **kwargs)


@pytest.mark.parametrize(
    ("name", "op"),
    [("products", aten.mm.out), ("images", aten.convolution_overrideable.default), ("reductions", aten.sum.IntList_out),
     ("softmax", aten._softmax.out), ("embedding", aten.index_select.out), ("float16", aten.mm.out)],
)  # fmt: skip
def test_a_kernel_that_is_wrong_only_when_large(device, fault, name, op):
    def negated(run, *args, **kwargs):
        result = run(op, *args, **kwargs)
        return run(aten.neg.out, result, out=result) if args[0].numel() > 40_000 else result

    fault(op, negated)
    for probe in probes.PROBES.values():
        probes.compare(probe, device)
    with pytest.raises(keras_dml.MismatchError, match="values differ"):
        large_probes.LargeProbes(device).compare(f"large {name}")


@pytest.mark.parametrize(
    ("slow", "largest", "tried", "words"),
    [
        (0, 96, [96], "the CPU$"),
        (1e30, 96, [3], "down.*GFLOP/s"),
        (0, 3, [96, 3], "down.*memory ran out for the large"),
    ],
)
def test_sizes_shrink_only_for_a_reason(device, monkeypatch, slow, largest, tried, words):
    def compare(probe, device, shape):
        rows.append(shape[0])
        if shape[0] > largest:
            raise errors.out_of_memory(None)

    rows, sizes = [], large_probes.LargeProbes(device)
    monkeypatch.setattr(keras_dml.software, "is_loaded", lambda: False)
    monkeypatch.setattr(large_probes, "_SLOW", slow)
    monkeypatch.setattr(probes, "compare", compare)
    sizes.compare("large softmax")
    assert rows == tried and re.search(words, str(sizes))


def test_wrong_training(device, fault):
    fault(aten.tanh.out, instead(aten.sigmoid.out))
    with pytest.raises(keras_dml.MismatchError, match=r"values differ.*and the CPU"):
        training.examine(device)


def test_command_lists_that_fail_their_self_test(device, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_DML_CACHE", str(tmp_path))
    monkeypatch.setenv("KERAS_DML_EXECUTOR", "auto")
    monkeypatch.setattr(self_test, "_faults", {})
    monkeypatch.setattr(self_test, "_CHILD", "raise SystemExit(5)")
    with pytest.raises(keras_dml.MismatchError, match=r"not used, because .* with status 5"):
        command_lists.examine(device)
    assert re.search("by the python executor.*; .*self-test failed", replay.examine(device))


def test_a_wrong_replay(device, fault):
    fault(aten.tanh.out, instead(aten.sigmoid.out), eager=False)
    with pytest.raises(keras_dml.MismatchError, match=r"values differ.*and eager training"):
        replay.examine(device)


def test_no_replay(device, monkeypatch):
    monkeypatch.setattr(Policy, "obstacle", lambda *_: "one of its layers does not support jit_compile")
    with pytest.raises(keras_dml.MismatchError, match="no step was replayed: one of its layers"):
        replay.examine(device)


def test_integer_products_that_do_not_wrap(device, fault):
    def product(run, a, b, out):
        return run(aten.maximum.out if out.dtype is torch.int32 else aten.mul.out, a, b, out=out)

    fault(aten.mul.out, product)
    with pytest.raises(keras_dml.MismatchError, match="should average"):
        noise.examine(device)


def test_random_numbers_that_do_not_repeat(device, fault):
    first = iter([aten.sin.out])
    fault(aten.cos.out, lambda run, *args, **kwargs: run(next(first, aten.cos.out), *args, **kwargs))
    with pytest.raises(keras_dml.MismatchError, match="different numbers the second time"):
        noise.examine(device)


def test_an_overflow_that_is_clipped(device, fault):
    def clipped(run, a, b, out):
        run(aten.mm.out, a, b, out=out)
        return run(aten.minimum.out, run(aten.maximum.out, out, low, out=out), high, out=out)

    low, high = (torch.tensor(x, dtype=torch.float16, device=device) for x in (-6e4, 6e4))
    fault(aten.mm.out, clipped)
    with pytest.raises(keras_dml.MismatchError, match=r"LossScaleOptimizer took the scale from 2\^22 to 2\^22"):
        loss_scaling.examine(device)
    assert loss_scaling.in_torch(device)[0] == 2**22


def test_no_such_adapter(doctor):
    status, text = doctor("--device", "77", "--json")
    found = json.loads(text)
    last = found["installation"][-1]
    assert (status, last["name"], last["ok"]) == (3, "adapter", False)
    assert "There is no adapter 77" in last["detail"] and f"0: {keras_dml.list_devices()[0].name}" in last["detail"]
    assert found["verdict"].startswith("The installation is sound, but there is no such adapter")


def test_having_no_adapter_is_not_blamed_on_the_choice(doctor, monkeypatch):
    monkeypatch.setenv("DML_VISIBLE_DEVICES", "-1")
    status, text = doctor()
    assert status == 3 and "leaves none visible" in text and "is sound" not in text


def test_the_basic_render_driver_is_explained(doctor, counters, monkeypatch, tmp_path):
    on_start(monkeypatch, tmp_path, "import os, keras_dml.reporting as x; x.set_fallback = lambda _: os._exit(9)")
    monkeypatch.setenv("SOFTDML_BASIC_RENDER", "1")
    text = doctor("--device", "0")[1]
    assert "(1414:008C, driver 1.0.0.0, 8.00 GiB," in text and "Basic Render Driver, which is no GPU" in text


@pytest.mark.parametrize(
    ("text", "shown"),
    [(r"at C:\Users\Zoë O'Neil\venv\python.exe", r"at ~\venv\python.exe"), (r"'c:\\users\\ZOEONE~1\\x'", r"'~\\x'"),
     ("/mnt/c/Users/zoe/x and /home/z/y", "~/x and ~/y"), ("A=/srv/ann B=/srv/ann/x", "A=~ B=~/x"),
     (r"D:\Ann\annex\x", r"D:\~\annex\x"), ("ann's 3/4", "ann's 3/4")],
)  # fmt: skip
def test_findings_name_no_user(monkeypatch, text, shown):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, "/srv/ann")
    assert Finding("any", True, text).detail == shown


def test_the_patches_are_listed_without_an_adapter(run_python):
    code = "from keras_dml.cli import main; main(['doctor', '--patches', '--json']); main(['doctor', '--patches'])"
    text = run_python(code, {"KERAS_DML_DEVICE": None, "DML_VISIBLE_DEVICES": "-1"}).stdout
    listed, end = json.JSONDecoder().raw_decode(text)
    assert {"torch.save", "torch.cuda.mem_get_info"} <= {each["target"] for each in listed}
    assert any(each["group"].startswith(engines.package()) for each in listed)
    assert all(each["why"] and f"  {each['target']}: {each['why']}" in text[end:] for each in listed)


# The doctor's child, as far as its first finding, on the software adapter.
BRIEFLY = """
import os, sys
from keras_dml import software
from keras_dml.cli.doctor import child, large_probes, probes

if not software.system_provides_directx():
    software.load()
for work in (child._TRIALS, probes.PROBES, large_probes.PROBES):
    work.clear()
"""
CRASH = """
child.engines.current().is_lost = lambda device: os.environ.get("KERAS_DML_TILED") != "0" and os._exit(77)
"""
FIRST_FAILS = """
def open_adapter(index, original=child.engines.current().open):
    if index == 0:
        raise child.NoAdapterError("Adapter 0 cannot be opened.")
    return original(index)

child.engines.current().open = open_adapter
"""


@needs_tiles
@pytest.mark.engine("torch-directml")
@pytest.mark.parametrize(("crash", "cause"), [("", "cannot be opened"), (CRASH, "status 77")], ids=["error", "crash"])
def test_a_first_tensor_that_fails_is_tried_without_tiled_resources(doctor, monkeypatch, tmp_path, crash, cause):
    on_start(monkeypatch, tmp_path, BRIEFLY + crash)
    for name, value in {} if crash else BROKEN_TILES.items():
        monkeypatch.setenv(name, value)
    status, text = doctor()
    assert status == 1, text
    assert re.search(f"FAIL  tiled resources .*{cause}.*So set KERAS_DML_TILED=0.\nok    operators", text), text


@needs_tiles
def test_every_gpu_is_examined_whatever_is_listed_before_it(monkeypatch, tmp_path, capsys):
    on_start(monkeypatch, tmp_path, BRIEFLY + FIRST_FAILS)
    for name, value in {"SOFTDML_ADAPTERS": "3", "SOFTDML_COMPUTE_ONLY": "2", "KERAS_DML_DEVICE": ""}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("KERAS_DML_TILED", "1")  # Or the doctor would try the first one again without them.
    assert main(["doctor", "--json"]) == 3
    found = json.loads(capsys.readouterr().out)
    (failure,) = (each["detail"] for each in found["installation"] if not each["ok"])
    assert failure.startswith("Adapter 0 cannot be opened") and [each["index"] for each in found["adapters"]] == [2]


def test_a_stall_is_reported(doctor):
    status, text = doctor("--timeout", "0.05")
    assert status == 3
    assert "no answer in 0.05 s" in text


@pytest.mark.parametrize(
    ("name", "version", "words"),
    [
        ("torch", "2.5.0+cpu", "keras-dml does not run on torch 2.5.0+cpu. Run `python -m pip install"),
        ("keras", "2.15.0", "2.15.0, but it must be at least 3.12"),
        ("torch", None, "not installed"),
        ("numpy", None, "not installed"),
    ],
)
def test_a_wrong_package(monkeypatch, name, version, words):
    installed = metadata.version

    def pretend(package):
        return (version or installed("not-a-package")) if package == name else installed(package)

    monkeypatch.setattr(metadata, "version", pretend)
    (bad,) = [each for each in installation.examine() if not each.ok]
    assert bad.name == name
    assert bad.detail.startswith(words)


def test_the_supported_versions_are_the_requirements():
    requirements = (Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8")
    for name in ("keras", "numpy"):
        low, high = (".".join(map(str, each)) for each in installation.SUPPORTED[name])
        assert f'"{name}>={low},<{high}"' in requirements


@pytest.mark.parametrize(("build", "listed", "ok"), [(18363, 0, False), (19041, 0, True), (18363, 1, True)])
def test_windows_needs_dxcore(monkeypatch, build, listed, ok):
    monkeypatch.setattr(dxcore, "listed", lambda: [("GPU", dxcore.Facts())] * listed)
    windows = SimpleNamespace(platform="win32", getwindowsversion=lambda: SimpleNamespace(build=build))
    monkeypatch.setattr(installation, "sys", windows)
    found = installation._system()
    assert (found.ok, "build 19041" in found.detail) == (ok, not ok)


@pytest.mark.skipif(sys.platform == "win32", reason="WSL is Linux")
def test_wsl_without_its_libraries(monkeypatch, tmp_path):
    monkeypatch.setattr("platform.release", lambda: "5.15.153.1-microsoft-standard-WSL2")
    monkeypatch.setattr(installation, "_WSL_LIBRARIES", tmp_path)
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    (tmp_path / "libd3d12.so").touch()
    (bad,) = [each for each in installation.examine() if not each.ok]
    assert "lacks libd3d12core.so and libdxcore.so" in bad.detail
    assert "wsl --update" in bad.detail


def test_one_faulty_adapter_of_two():
    adapters = [Examination(index, "GPU", True, False, [Finding("training", not index, "")]) for index in (0, 1)]
    diagnosis = Diagnosis([], adapters)
    assert diagnosis.status == 1
    assert diagnosis.verdict.startswith("Do not use adapter 1 ")
