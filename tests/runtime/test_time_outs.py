"""Neither a child that takes too long, nor a process that it has started, holds its parent up."""

import subprocess

import pytest

from keras_dml.runtime import processes

HOLDER = """
import os, sys, time
for _ in range(600):
    if not os.path.exists(sys.argv[1]):
        break
    time.sleep(0.1)
else:
    os.remove(sys.argv[1])
"""
START = "import subprocess, sys; holder = subprocess.Popen([sys.executable, '-c', *sys.argv[1:]], stdout=sys.stdout)"


@pytest.fixture
def holder(tmp_path):
    """The arguments for a process that keeps its parent's output open until the test has ended, or for a minute."""
    (held := tmp_path / "held").touch()
    yield [HOLDER, str(held)], held.exists
    held.unlink(missing_ok=True)


def test_a_time_out_does_not_wait_for_a_process_that_has_inherited_the_output(holder):
    arguments, is_holding = holder
    with pytest.raises(subprocess.TimeoutExpired):
        processes.run_python(f"{START}; holder.wait()", arguments, {}, timeout=4)
    assert is_holding()


def test_a_child_that_has_ended_gives_its_output_though_such_a_process_lives_on(holder):
    arguments, is_holding = holder
    done = processes.run_python(f"{START}; print('Zo\\xeb'); sys.exit('why')", arguments, {}, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (1, "Zoë\n", "why\n")
    assert is_holding()
