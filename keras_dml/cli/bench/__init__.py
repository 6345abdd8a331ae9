"""`keras-dml bench`: times models on an adapter, and in the other ways this machine can run Keras."""

import argparse
import json
import math
import re
import sys

from keras_dml import environment, software
from keras_dml.cli.bench import tables
from keras_dml.cli.bench.models import MODELS, QUICK, REAL, SETS, SIZES
from keras_dml.cli.bench.processes import run_job
from keras_dml.cli.bench.records import ADAPTER_MODES, MODES, OPTIONAL_MODES, PLUGIN_MODES, BenchReport, Job, Result
from keras_dml.engines.base import DeviceError
from keras_dml.runtime import adapters, choosing

SUMMARY = "time training on an adapter"
_TIMEOUTS = {"quick": 120.0, "real": 600.0}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="the adapter, as use_device takes it (default: KERAS_DML_DEVICE, or auto)")
    parser.add_argument(
        "--only",
        nargs="+",
        type=_models,
        metavar="REGEX",
        help=f"the models: names, regular expressions, or the sets quick, real and all. quick, the default, is "
        f"{', '.join(QUICK)}. real is {', '.join(REAL)}: these can take minutes each and several GB, and one that does "
        "not fit is reported as out of memory",
    )
    parser.add_argument(
        "--modes",
        nargs="+",
        type=_modes,
        metavar="MODE",
        help="; ".join(f"{mode}: {meaning}" for mode, meaning in MODES.items()) + " (default: all that are present)",
    )
    parser.add_argument(
        "--size",
        type=_word,
        choices=SIZES,
        help="of the models (default: full, but small on the software adapter without --dry)",
    )
    parser.add_argument(
        "--dry", action="store_true", help="skip the kernels, leaving the counts and the host's time (software adapter)"
    )
    parser.add_argument(
        "--profile", action="store_true", help="also show keras_dml's time by kernel, from one more epoch"
    )
    parser.add_argument(
        "--start",
        action="store_true",
        help="also time the first 30 steps, and the wait for steady ones, from empty caches and then from warm ones",
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        metavar="SECONDS",
        help="for one model in one mode (default: {quick:g}, or {real:g} for a real model)".format(**_TIMEOUTS),
    )
    parser.add_argument(
        "--cuda-python",
        default=sys.executable,
        metavar="PATH",
        help="another environment's Python, for cuda and jax; CUDA_PYTHONPATH, if set, is their PYTHONPATH",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, and the tables to stderr")


def run(options: argparse.Namespace) -> int:
    """Time the models. The status is 1 if the plugin failed, ran out of memory or nothing ran, not if a peer failed."""
    modes = list(dict.fromkeys(mode for group in options.modes or [MODES] for mode in group))
    if options.profile and not set(modes) & set(PLUGIN_MODES):
        _progress("keras-dml: --profile times keras_dml's own kernels. Add plugin or half to --modes.")
        return 2
    needs_adapter = options.dry or any(mode in ADAPTER_MODES for mode in modes)
    index = _choose_adapter(options) if needs_adapter else None
    is_software = index is not None and software.is_loaded()
    report = BenchReport(
        adapter=None if index is None else adapters.names()[index],
        size=options.size or ("small" if is_software and not options.dry else "full"),
        dry=options.dry,
    )
    _progress(tables.heading(report))

    models = [name for name in MODELS if any(name in group for group in options.only or [QUICK])]
    for number, model in enumerate(models, 1):
        for mode in list(modes):
            _progress(f"[{number}/{len(models)}] {model} {mode}: ", end="")
            profile = options.profile and mode in PLUGIN_MODES
            job = Job(model, mode, report.size, options.dry, index, is_software, profile, options.start)
            python = options.cuda_python if mode in OPTIONAL_MODES else sys.executable
            result = run_job(job, python, options.timeout or _TIMEOUTS["real" if model in REAL else "quick"])
            _progress(tables.outcome(result))
            if result.status == "absent":
                modes.remove(mode)
            if result.status != "absent" or options.modes:
                report.results.append(result)

    print("\n" + tables.render(report), file=sys.stderr if options.json else sys.stdout)
    if options.json:
        print(json.dumps(report.to_json(), indent=2))
    return 0 if _succeeded(report.results) else 1


def _choose_adapter(options: argparse.Namespace) -> int:
    index = choosing.resolve(choosing.normalize(options.device or adapters.variable() or "auto"), None)
    if index is None:
        raise DeviceError("The device must be an adapter. To time the CPU alone, use --modes cpu.")
    if options.dry and software.counters() is None:
        raise DeviceError("--dry needs the software adapter: a GPU's kernels cannot be skipped.")
    return index


def _succeeded(results: list[Result]) -> bool:
    ran = any(result.status == "ok" for result in results)
    return ran and not any(x.error for x in results if x.mode in PLUGIN_MODES and x.status != "not applicable")


def _progress(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


def _word(text: str) -> str:
    return environment.unquote(text).lower()


def _models(pattern: str) -> list[str]:
    """The models that a pattern matches. A whole name means that one alone, as resnet50 is part of another name."""
    choices = []
    for word in re.findall(r"[^\s,|'\"]+", pattern) or ["quick"]:
        names = [word.lower()] if word.lower() in MODELS else SETS.get(word.lower())
        choices.append(f"^({'|'.join(names)})$" if names else word)
    try:
        found = [name for name in MODELS if re.search("|".join(choices), name, re.IGNORECASE)]
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{pattern!r} is not a regular expression: {error.msg}") from None
    if not found:
        known = f"{', '.join(MODELS)}, nor the sets {', '.join(SETS)}"
        raise argparse.ArgumentTypeError(f"{pattern!r} matches none of {known}")
    return found


def _modes(text: str) -> list[str]:
    modes = re.findall(r"[^\s,'\"]+", text.lower())
    if not modes or not set(modes) <= set(MODES):
        raise argparse.ArgumentTypeError(f"{text!r} is not among {', '.join(MODES)}")
    return modes


def _seconds(text: str) -> float:
    try:
        seconds = float(_word(text))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86400:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds between 0 and a day")
    return seconds
