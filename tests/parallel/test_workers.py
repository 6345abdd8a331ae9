"""Two real processes, each on an adapter of its own."""

import os
import pickle
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_dml
from keras_dml import caches
from keras_dml.executors.tiers import COMMAND_LIST, FUSED_LIST
from keras_dml.executors.validation import self_test
from tests.conftest import CHOICE, ROOT
from tests.parallel.scripts import keras_cases
from tests.parallel.scripts.keras_cases import X, Y, fitted, network

SCRIPTS = Path(__file__).with_name("scripts")


@pytest.fixture
def python(pytestconfig, tmp_path):
    if keras_dml.device_count() < 2:
        pytest.skip("it needs two adapters")

    def run(*arguments, status=0, **settings):
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        device = "software" if pytestconfig.stash[CHOICE] == "software" else "auto"
        settings = os.environ | {"KERAS_DML_DEVICE": device, "PYTHONPATH": path, "PYTHONIOENCODING": "utf-8"} | settings
        options = {"capture_output": True, "encoding": "utf-8", "errors": "replace", "input": "", "timeout": 600}
        done = subprocess.run([sys.executable, *map(str, arguments)], env=settings, cwd=tmp_path, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def workers(python):
    return lambda *arguments, **options: python("-m", "keras_dml", "run", "--workers", 2, *arguments, **options)


def assert_close(actual, expected, note=""):
    keras.tree.assert_same_structure(actual, expected)
    for mine, theirs in zip(*map(keras.tree.flatten, (actual, expected)), strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=1e-5, err_msg=note)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def by_hand(python, *arguments, **settings):
    """Runs two workers without a launcher. Each must end with status 0."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": ""}
    job |= {"KERAS_DML_TIMEOUT": "200", **settings}
    with ThreadPoolExecutor() as machines:
        return list(machines.map(lambda rank: python(*arguments, RANK=rank, LOCAL_RANK=rank, **job), "01"))


def saved(path, count=6):
    with np.load(path) as file:
        return [file[f"arr_{number}"] for number in range(count)], file.get("epochs")


@pytest.mark.keras
def test_an_unchanged_script_gives_the_results_of_one_worker_at_twice_the_batch(workers, tmp_path):
    printed = workers(SCRIPTS / "keras_cases.py").stdout
    first, second = (pickle.loads((tmp_path / f"results{rank}").read_bytes()) for rank in (0, 1))
    for case in keras_cases.CASES:
        expected = case(8)
        for found in (first, second):
            assert_close(found[case.__name__], expected, case.__name__)
    assert first["loss_scaling"][1] == 1
    assert_close(first["alike"], second["alike"])
    assert_close(first["without_logs"], second["without_logs"])
    for found in (first, second):
        assert {name: counts for name, counts in found["visits"].items() if np.any(np.asarray(counts) != 1)} == {}
    assert "another worker's batch" in first["bad_label"][0] and "a class label" in second["bad_label"][0]
    assert first["bad_label"][1] and second["bad_label"][1]
    assert (first["mask"] != second["mask"]).mean() > 0.2
    assert (first["device"], second["device"]) == ("privateuseone:0", "privateuseone:1")
    assert first["addresses"] == second["addresses"] == {"127.0.0.1"}
    assert sorted(x.name for x in tmp_path.glob("by*")) == ["by0.csv", "by0.keras"]
    assert printed.count("Epoch 1/2") == printed.count("printed by") == 1


def test_a_killed_worker_ends_the_job_and_a_restart_resumes_it(workers, tmp_path):
    errors = workers(SCRIPTS / "interrupted.py", "die", status=1).stderr
    assert "worker 1 ended with status 9" in errors
    assert [x.name for x in tmp_path.iterdir()] == ["backup0"]
    workers(SCRIPTS / "interrupted.py", KERAS_DML_EXECUTOR="fused")
    expected, _ = fitted(network(), X, Y, batch_size=8, epochs=4, shuffle=False)
    for rank in (0, 1):
        weights, epochs = saved(tmp_path / f"weights{rank}.npz")
        assert epochs.tolist() == [2, 3]
        assert_close(weights, expected)


def test_under_torchrun_with_unequal_shards_and_mistakes(python, tmp_path):
    meeting = "--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--local-addr", "127.0.0.1"
    arguments = "-m", "torch.distributed.run", "--nproc-per-node", 2, *meeting, SCRIPTS / "by_torchrun.py"
    python(*arguments, KERAS_DML_EXECUTOR="python", USE_LIBUV="0")
    expected, _ = fitted(network(), X, Y, batch_size=8, shuffle=False)
    for rank in (0, 1):
        assert_close(saved(tmp_path / f"weights{rank}.npz")[0], expected)


def test_workers_started_by_hand_use_the_address_that_faces_the_first(python, tmp_path):
    """cmd's `set` keeps a trailing space."""
    done = by_hand(python, SCRIPTS / "by_hand.py", MASTER_ADDR="127.0.0.1 ", KERAS_DML_EXECUTOR="python")
    assert all("gloo was given 127.0.0.1" in each.stdout for each in done)
    expected, _ = fitted(network(), X, Y, batch_size=8, shuffle=False)
    for rank in (0, 1):
        assert_close(saved(tmp_path / f"weights{rank}.npz")[0], expected)


def test_collectives_and_distributed_data_parallel_as_written_for_nccl(workers, tmp_path):
    """The temporary folder is not in ASCII, as under many users' names."""
    (temporary := tmp_path / "Zoë 张").mkdir()
    settings = dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(temporary))
    assert "reached the end" in workers("--cuda", SCRIPTS / "for_cuda.py", **settings).stdout


@pytest.mark.parametrize("how", ["exit", "destroy"])
def test_a_job_ends_while_gloo_still_has_a_tensor_to_free(python, how):
    by_hand(python, SCRIPTS / "ending.py", how)


def test_workers_switch_to_their_fused_lists_in_one_step(workers, device, tmp_path):
    for tier in (COMMAND_LIST, FUSED_LIST):
        self_test.require(device, tier)
    shutil.copytree(caches.folder() / "self-tests", tmp_path / "cache/self-tests", copy_function=shutil.copyfile)
    workers(SCRIPTS / "switching.py", KERAS_DML_EXECUTOR="auto", KERAS_DML_CACHE=str(tmp_path / "cache"))
