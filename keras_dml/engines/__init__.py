"""Chooses the engine. A process has one, since torch has one slot for a third party's device.

The rest of the package knows only the interface in `base`. An engine is loaded by name, like a plug-in, so its own
package may import the layers that it serves.
"""

import functools
import importlib

from keras_dml.engines.base import Engine

PACKAGE = f"{__name__}.torch_directml"  # The engine for the installed torch. Its `engine` module has `create`.
LIBRARIES = frozenset({"torch_directml"})  # The other Python packages that it runs. They are not the user's code.


@functools.cache
def current() -> Engine:
    """The engine. Its first use loads it, so Direct3D must be there by then."""
    return importlib.import_module(f"{PACKAGE}.engine").create()
