"""A child that takes too long never holds its parent up."""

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


def test_a_time_out_does_not_wait_for_a_process_that_has_inherited_the_pipes(tmp_path):
    (held := tmp_path / "held").touch()
    child = "import subprocess, sys; subprocess.run([sys.executable, '-c', *sys.argv[1:]], stdout=sys.stdout)"
    with pytest.raises(subprocess.TimeoutExpired):
        processes.run_python(child, [HOLDER, str(held)], {}, timeout=4)
    assert held.exists()  # The holder has not given up yet.
    held.unlink()
