"""`keras-dml run`: runs an unchanged script on an adapter, as `python` would run it."""

import argparse
import builtins
import functools
import importlib.machinery
import multiprocessing.spawn
import os
import pkgutil
import runpy
import sys
import types

from keras_dml import activation, cuda, environment, patching, software
from keras_dml.engines.base import DeviceError
from keras_dml.runtime import adapters, choosing

SUMMARY = "run a script on an adapter, unchanged"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--device DEVICE] [--cuda] [--workers N] (script.py | -m module) [argument ...]"
    parser.add_argument("--device", help=f"what use_device takes (default: {adapters.VARIABLE}, or else auto)")
    parser.add_argument("--cuda", action="store_true", help="send the script's CUDA calls to the adapter")
    parser.add_argument("--workers", type=_count, default=1, metavar="N", help="train on N adapters, in N processes")
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("command_line", nargs=argparse.REMAINDER, help="the script or module, and its own arguments")
    parser.set_defaults(error=parser.error)


def _count(text: str) -> int:
    if not (word := environment.unquote(text)).isdecimal() or not int(word):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of workers, such as 2")
    return int(word)


def run(options: argparse.Namespace) -> int:
    """Run the script, and return the exit status. Its own `sys.exit` passes through."""
    argv = options.command_line[options.command_line[:1] == ["--"] :]
    if not argv:
        options.error("give a script, or -m and a module")
    if not options.module and not os.path.exists(argv[0]):
        options.error(f"there is no file {argv[0]!r}. For a module, write -m {argv[0]}")
    choice = options.device if options.device is not None else adapters.variable() or "auto"
    if options.workers > 1:
        return _launch(options, choice, argv)
    return _run(choice, options.cuda, options.module, argv)


def _run(choice: str, redirects: bool, is_module: bool, argv: list[str]) -> int:
    device = activation.use_device(choice)
    # For the programs that the script starts. Only this word loads the software adapter.
    os.environ[adapters.VARIABLE] = "software" if software.is_loaded() and device.type != "cpu" else str(device)
    _carry_over()
    if redirects:
        cuda.redirect_cuda()
    try:
        _run_as_main(argv, is_module)
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return 1
    return 0


def _launch(options: argparse.Namespace, choice: str, argv: list[str]) -> int:
    from keras_dml.parallel import job, launching

    try:
        job.timeout()
    except ValueError as error:
        options.error(str(error))
    choosing.resolve(text := choosing.normalize(choice), None)
    if text in ("auto", "software", "gpu") and options.workers > len(adapters.gpus()):
        raise DeviceError(
            f"--workers {options.workers} needs as many adapters. Ask for {len(adapters.gpus())}, or name one with "
            f"--device for all the workers to share. {adapters.describe(adapters.names())}"
        )
    return launching.launch(options.workers, functools.partial(_run, choice, options.cuda, options.module, argv))


@patching.patch(multiprocessing.spawn, "get_preparation_data", why="Under `run`, a spawned worker gets the device.")
def _prepare(original: patching.Function, name: str) -> dict[str, object]:
    return original(name) | activation.for_worker(_carry_over)


def _carry_over() -> None:
    """Make spawned workers, and their own workers, start on the chosen device. Forked ones inherit everything."""
    patching.apply(__name__)


def _run_as_main(argv: list[str], is_module: bool) -> None:
    """Run a script or a module as `__main__`, which stays in place for the threads and handlers that outlive it."""
    main = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    sys.modules["__main__"] = main
    sys.argv = argv
    if "__mp_main__" in sys.modules:  # multiprocessing's alias, by which a worker's results name the script's classes.
        sys.modules["__mp_main__"] = main
    path = os.path.abspath(argv[0])
    replaced = 0 if sys.flags.isolated or getattr(sys.flags, "safe_path", False) else 1  # Our own launcher's folder.
    if is_module or pkgutil.get_importer(path):  # Otherwise a folder or a zip file, with a __main__.py.
        sys.path[:replaced] = [os.getcwd() if is_module else path]
        runpy._run_module_as_main(argv[0], is_module)  # type: ignore[attr-defined]
    else:
        sys.path[:replaced] = [os.path.dirname(os.path.realpath(path))]
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __loader__=loader, __cached__=None)
        exec(loader.source_to_code(loader.get_data(path), path), vars(main))
