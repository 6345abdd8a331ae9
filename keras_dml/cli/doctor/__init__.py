"""`keras-dml doctor`: says whether this installation, and each adapter's driver, can be trusted."""

import argparse
import dataclasses
import json
import time

from keras_dml.cli.doctor import installation, patches, supervising
from keras_dml.cli.doctor.findings import Diagnosis
from keras_dml.runtime import adapters

SUMMARY = "check the installation, and each adapter against the CPU"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", help="an index, part of a name, 'auto' or 'software' (default: KERAS_DML_DEVICE, or every adapter)"
    )
    parser.add_argument("--patches", action="store_true", help="only list what is patched in Keras and torch, and why")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--timeout", type=_seconds, default=900, help="seconds allowed to each adapter (default: 900)")
    parser.epilog = (
        "Exit status: 0 if all is well, 1 if an adapter gives a wrong result, fails or crashes, "
        "2 for a mistake in the command, and 3 if the installation is broken or there is no such adapter."
    )


def _seconds(text: str) -> float:
    if not 0 < float(text) < 1e6:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")
    return float(text)


def run(options: argparse.Namespace) -> int:
    if options.patches:
        patches.show(options.json)
        return 0
    start = time.perf_counter()
    diagnosis = Diagnosis(installation.examine())
    if not options.json:
        print("\n".join(map(str, diagnosis.installation)), flush=True)
    choice = options.device or adapters.variable()
    if not options.device and choice.lower() == "cpu":
        choice = ""
    for found in supervising.examine(choice, options.timeout):
        diagnosis.add(found)
        if not options.json:
            print(found, flush=True)
    if options.json:
        whole = {"status": diagnosis.status, "verdict": diagnosis.verdict, **dataclasses.asdict(diagnosis)}
        print(json.dumps({**whole, "seconds": round(time.perf_counter() - start, 1)}, indent=2))
    else:
        print(f"\n{diagnosis.verdict}")
    return diagnosis.status
