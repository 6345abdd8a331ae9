"""Building and loading the adapter, and what a user is told when that cannot be done."""

import platform
import shutil
import subprocess
import sys

import pytest

from keras_dml import software
from keras_dml.software import build, settings
from tests.software.windows import install

REFUSAL = """
try:
    software.load()
except RuntimeError as error:
    print(error)
assert not software.is_loaded()
"""


def test_nothing_is_loaded_until_asked_for(run, tmp_path):
    code = """
        import sys
        assert not software.is_loaded() and not software.system_provides_directx() and software.counters() is None
        assert not {"torch", "llvmlite", "keras_dml.software.build"} & set(sys.modules)
        for action in (software.reset_peak, software.remove_device, lambda: software.skip_kernels(True)):
            try:
                action()
            except RuntimeError as error:
                print(error)
    """
    out, _ = run(code, SOFTDML_CACHE=tmp_path / "cache")
    assert out.count("needs the software adapter") == 3
    assert not (tmp_path / "cache").exists()


def test_racing_processes_build_it_and_later_ones_reuse_it(start, run, tmp_path):
    code = """
        import ctypes, os
        environment = dict(os.environ)
        software.load()
        software.load()
        assert software.is_loaded() and not software.system_provides_directx() and os.environ == environment
        assert ctypes.CDLL("libd3d12.so").D3D12CreateDevice and ctypes.CDLL("libdxcore.so").DXCoreCreateAdapterFactory
        assert software.counters() == software.Counters(*[0] * 9)
    """
    cache = tmp_path / "a, \N{GREEK SMALL LETTER BETA} cache"
    racers = [start(code, SOFTDML_CACHE=cache) for _ in range(3)]
    errors = "".join(racer.communicate(timeout=600)[1] for racer in racers)
    assert [racer.returncode for racer in racers] == [0, 0, 0], errors
    assert "building the software adapter" in errors
    assert sorted(path.name for path in cache.glob("adapter-*/*")) == ["libd3d12.so", "libdxcore.so"]
    assert run(code, SOFTDML_CACHE=cache) == ("", "")


def test_it_is_still_loaded_for_a_second_import(run):
    run("""
        import importlib, sys
        software.load()
        for name in [name for name in sys.modules if name.startswith("keras_dml.software")]:
            del sys.modules[name]
        again = importlib.import_module("keras_dml.software")
        assert again is not software and again.is_loaded() and not again.system_provides_directx()
    """)


def test_a_library_on_the_path_counts_as_the_systems(run):
    code = "assert software.system_provides_directx() and software.counters() is not None" + REFUSAL
    out, _ = run(code, LD_LIBRARY_PATH=build.prepare().folder)
    assert "has its own libd3d12.so" in out


@pytest.mark.parametrize(
    ("before", "variables", "remedy"),
    [
        ("", {"PATH": "", "CC": ""}, "apt-get install gcc"),
        ("", {"CC": "no-such-compiler"}, "CC names 'no-such-compiler'"),
        ("", {"CC": "cc -nostdinc", "SOFTDML_CACHE": "cache"}, "libc6-dev"),
        ("import sys; sys.modules['llvmlite'] = None", {}, 'pip install "keras-dml[software]"'),
        ("import llvmlite; llvmlite.__version__ = '0.43.0'", {}, "0.45 or later, not 0.43.0"),
        ("open('file', 'w').close()", {"SOFTDML_CACHE": "file/cache"}, "Set SOFTDML_CACHE"),
        ("", {"SOFTDML_FLOAT64": "no"}, "SOFTDML_FLOAT64 is 'no'. Set it to 0 or 1"),
    ],
)
def test_a_refusal_names_the_remedy(run, before, variables, remedy):
    assert remedy in run(before + REFUSAL, **variables)[0]


def test_a_damaged_library_is_named(run, tmp_path):
    folder = tmp_path / "cache" / build.prepare().folder.name
    shutil.copytree(build.prepare().folder, folder)
    (folder / "libd3d12.so").write_bytes(b"")
    assert f"Delete {folder}" in run(REFUSAL, SOFTDML_CACHE=folder.parent)[0]


def test_other_processors_are_refused(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    with pytest.raises(RuntimeError, match="only on x86-64 Linux, and this is aarch64"):
        build.check_platform()


@pytest.mark.skipif(sys.platform != "win32", reason="is about Windows")
def test_windows_provides_directx():
    assert software.system_provides_directx()
    assert not software.is_loaded()
    with pytest.raises(RuntimeError, match="only on x86-64 Linux"):
        software.load()


@pytest.mark.parametrize("value", ["-1", '"17"', "17", "two", "1.5", "0x2", "\N{ARABIC-INDIC DIGIT TWO}"])
def test_bad_settings(monkeypatch, value):
    monkeypatch.setenv("SOFTDML_ADAPTERS", value)
    with pytest.raises(RuntimeError, match=r"SOFTDML_ADAPTERS .* from 0 to 16"):
        settings.check()


def test_the_cache_follows_xdg_unless_it_is_set(toolchain, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SOFTDML_CACHE", "")
    monkeypatch.setenv("XDG_CACHE_HOME", "not/absolute")
    assert build.cache_folder() == tmp_path / ".cache/keras-dml"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert build.cache_folder() == tmp_path / "xdg/keras-dml"
    monkeypatch.setenv("SOFTDML_CACHE", "mine")
    assert build.cache_folder() == tmp_path / "mine"


@pytest.mark.parametrize(
    ("system", "compiler"),
    [(build.NATIVE / "platform/linux.c", "cc"), (install.PLATFORM, install.COMPILER)],
    ids=["linux", "windows"],
)
def test_the_sources_compile_without_warnings(toolchain, system, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    sources = [*build.direct3d_sources(build.cpu_engine(), system), build.NATIVE / "dxcore.c"]
    command = [compiler, "-std=gnu11", "-D_GNU_SOURCE", "-Wall", "-fsyntax-only", f"-I{build.NATIVE}", *sources]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
