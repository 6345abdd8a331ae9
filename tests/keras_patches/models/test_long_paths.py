"""Windows refuses a path of 260 characters, unless long paths are turned on. Wine does not, so a hook does."""

import sys

import pytest

pytestmark = [pytest.mark.keras, pytest.mark.skipif(sys.platform != "win32", reason="only Windows has the limit")]

CODE = r"""
import os, sys, keras, numpy as np, torch
from pathlib import Path

def refuse(event, args):
    if event in ("open", "os.mkdir", "os.rename", "os.scandir", "shutil.copyfile"):
        for path in (os.fspath(x) for x in args[:2] if isinstance(x, (str, Path))):
            if not path.startswith("\\\\?\\") and len(os.path.abspath(path)) >= (248 if event == "os.mkdir" else 260):
                raise FileNotFoundError(f"too long: {path}")

sys.addaudithook(refuse)
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(6), keras.layers.Dense(4)])
model.compile("sgd", "mse")
x, deep = np.ones((2, 3)), Path.cwd() / ("d" * (235 - len(os.getcwd())))
deep.mkdir()
for folder in (deep, Path.cwd(), Path(os.environ["SHALLOW"])):
    for ending, save, load, spare in [
        (".keras", model.save, keras.saving.load_model, 0),
        (".h5", model.save, lambda path: keras.saving.load_model(path, compile=False), 0),
        (".weights.h5", model.save_weights, model.load_weights, 0),
        (".weights.json", lambda path: model.save_weights(path, max_shard_size=1e-7), model.load_weights, 4),
        (".pt", lambda path: torch.save(model.weights[0].value, path), torch.load, 0),
    ]:
        path = str(folder / "m").ljust(259 - spare - len(ending), "m") + ending
        save(path), save(path), load(path)
    assert not list(folder.glob(".saving*"))
model.save(str(deep / "u"), zipped=False)
keras.saving.load_model(str(deep / "u"))
backup = keras.callbacks.BackupAndRestore(str(deep.with_name(deep.name[:-5])), double_checkpoint=True)
model.fit(x, np.ones((2, 4)), epochs=2, verbose=0, callbacks=[backup])
"""


def test_a_path_of_259_characters(run_python, tmp_path_factory):
    """In a deep folder, and by a long name in one that is shallower than the temporary folder."""
    shallow, temporary = tmp_path_factory.mktemp("s"), tmp_path_factory.mktemp("t" * 20)
    run_python(CODE, {"SHALLOW": str(shallow), **dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(temporary))})
