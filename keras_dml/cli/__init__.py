"""The command line: `python -m keras_dml`, or `keras-dml`."""

import argparse
import importlib
import io
import pkgutil
import sys
from collections.abc import Sequence

from keras_dml.engines.base import DeviceError
from keras_dml.version import __version__

# A command is a module of this package with SUMMARY, `add_arguments` and `run`. None imports torch until it runs.
_COMMANDS = {
    module.name: importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    parser = argparse.ArgumentParser(prog="keras-dml", description="Run Keras 3 on any DirectX 12 GPU.")
    parser.add_argument("--version", action="version", version=f"keras-dml {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = module.SUMMARY
        module.add_arguments(commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."))
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # An adapter's name may not fit the console's code page.
    try:
        return _COMMANDS[options.command].run(options)
    except DeviceError as error:
        print(f"keras-dml: {error}", file=sys.stderr)
        return 1
