"""Keeps the previous checkpoint when saving fails.

Keras truncates the file first and reads the weights afterwards, so a driver reset costs the model and its last copy.
"""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import keras
from keras.src.callbacks.backup_and_restore import BackupAndRestore
from keras.src.legacy.saving import legacy_h5_format
from keras.src.saving import saving_lib
from keras.src.utils import file_utils

from keras_dml import atomic_files
from keras_dml.patching import Function, patch

_WHY = "A failed save would cost the previous file."


def _is_local(filepath: object) -> bool:
    if not isinstance(filepath, str | os.PathLike):
        return False
    return "://" not in str(filepath) and not file_utils.is_remote_path(str(filepath))


@patch(saving_lib, "save_model", "save_weights_only", why=_WHY)
@patch(legacy_h5_format, "save_model_to_hdf5", why=_WHY)
def _save(original: Function, model: keras.Model, filepath: Any, *args: Any, **kwargs: Any) -> None:
    if _is_local(filepath):
        with atomic_files.staged_file(filepath) as stage:
            original(model, stage, *args, **kwargs)
    elif original.__name__ == "save_weights_only" and file_utils.is_remote_path(str(filepath)):
        folder, _, name = str(filepath).rpartition("/")  # Keras would upload them even if writing them had failed.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as stage:
            original(model, os.path.join(stage, name), *args, **kwargs)
            for written in Path(stage).iterdir():
                file_utils.copy(str(written), f"{folder}/{written.name}")
    else:
        original(model, filepath, *args, **kwargs)


@patch(BackupAndRestore, "_save_model", why="The weights and the note of their epoch must change together.")
def _back_up(original: Function, callback: keras.callbacks.Callback) -> None:
    if not _is_local(callback.backup_dir):
        return original(callback)
    paths = {name: getattr(callback, name) for name in ("_weights_path", "_training_metadata_path")}
    os.makedirs(callback.backup_dir, exist_ok=True)
    with atomic_files.staged_folder(Path(callback.backup_dir)) as stage:
        try:
            for name, path in paths.items():
                if callback.double_checkpoint and os.path.exists(path):
                    shutil.copyfile(path, stage / Path(getattr(callback, f"_prev{name}")).name)
                setattr(callback, name, str(stage / Path(path).name))
            original(callback)
        finally:
            vars(callback).update(paths)
