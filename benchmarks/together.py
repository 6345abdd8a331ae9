"""The benchmark for a large machine that is hired by the minute.

    python benchmarks/together.py results.json resnet50:plugin,cuda,jax bert:plugin,half

Most of a job's time goes into starting and compiling. Here all the jobs do that at once, and are then timed one at a
time while the others wait. So the GPU must hold them all. The plugin's jobs also get a profile.
"""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import keras_dml
from keras_dml.cli.bench import loops, measure, models, processes, tables
from keras_dml.cli.bench.records import PLUGIN_MODES, BenchReport, Job, Result

_START = "import sys; sys.path += sys.argv[1:3]; import together; together.work(sys.argv[3])"


def warm_up(loop: loops.Loop, workload: loops.Workload) -> None:
    """Take as few steps as it needs to fuse them. More would keep the GPU from the jobs that are timing matmuls."""
    with keras_dml.profile():  # A step then waits for its fused list.
        for _ in range(15):
            loop(workload.first(3))
            if "fused list" in keras_dml.report().executors.values():
                break


def work(job_as_json: str) -> None:
    job = Job(**json.loads(job_as_json))
    answers = sys.stdout
    loop = models.LOOPS[job.model]
    with measure._set_up(job), contextlib.redirect_stdout(sys.stderr):
        workload = measure._build(job)
        loop(workload.first(3))
        if job.mode in PLUGIN_MODES:
            warm_up(loop, workload)
        print("ready", file=answers, flush=True)
        sys.stdin.readline()
        result = measure._measure(job, loop, workload)
        if job.profile:
            result = measure._profiled(result, loop, workload)
        print(json.dumps(dataclasses.asdict(result) | {"first_step_ms": None}), file=answers, flush=True)


def start(job: Job, log: Path) -> subprocess.Popen:
    here = Path(__file__).absolute().parent
    command = [sys.executable, "-c", _START, str(here), str(here.parent), json.dumps(dataclasses.asdict(job))]
    with log.open("w", encoding="utf-8") as errors:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        variables = {name: x for name, x in (os.environ | processes._variables(job.mode)).items() if x is not None}
        return subprocess.Popen(command, env=variables, text=True, **pipes)


def main(output: str, *wanted: str, size: str = "full") -> None:
    pairs = [(name, mode) for name, _, modes in (x.partition(":") for x in wanted) for mode in modes.split(",")]
    jobs = [Job(name, mode, size, False, 0, False, mode in PLUGIN_MODES) for name, mode in pairs]
    logs = [Path(f"{output}.{job.model}.{job.mode}.log") for job in jobs]
    children = list(map(start, jobs, logs))
    report = BenchReport(adapter=None, size=size, dry=False)
    for job, child in zip(jobs, children, strict=True):
        child.stdout.readline()
        print(job.model, job.mode, "is ready", flush=True)
    for job, child, log in zip(jobs, children, logs, strict=True):
        answer = child.communicate("\n")[0]
        words = processes._last_words(log.read_text(encoding="utf-8", errors="replace"))
        report.results.append(Result(**json.loads(answer)) if answer else Result(job.model, job.mode, "failed", words))
        log.unlink()
        print(job.model, job.mode, tables.outcome(report.results[-1]), flush=True)
        Path(output).write_text(json.dumps(report.to_json(), indent=2), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[2:] else sys.exit(__doc__)
