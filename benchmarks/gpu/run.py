"""Times training steps on one GPU, for Shardwright and its peers, each in a process of its own.

The cache pass compiles two-layer models concurrently, to fill the caches of Inductor and Triton.
The timed pass then gives the GPU to one process at a time, while the next ones import and plan.
Workloads with several ranks run as rank 0 of a fake process group: they time one rank's kernels
and host work, and no communication. `jobs.py` lists the workloads and variants.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jobs import PEER_VARIANTS, Job, parse_jobs
from report import format_progress, format_report

MAX_CACHE_ATTEMPTS = 3
CPU_COUNT = len(os.sched_getaffinity(0))


class Runner:
    """Starts workers, and records each result as soon as its worker exits."""

    def __init__(self, options: argparse.Namespace, lock_path: str) -> None:
        self.options, self.lock_path = options, lock_path
        self.records: list[dict] = []
        self._output_lock = threading.Lock()
        if options.output and options.output.exists():
            self.records = [json.loads(line) for line in options.output.read_text().splitlines()]
            self.records = [record for record in self.records if record["toy"] == options.toy]

    def run_pass(self, mode: str, jobs: list[Job], process_count: int) -> None:
        if self.options.resume:
            finished = {(r["job"], r["mode"]) for r in self.records if "first_loss" in r}
            jobs = [j for j in jobs if not finished & {(str(j), mode), (str(j), "timed")}]
        with ThreadPoolExecutor(process_count) as pool:
            list(pool.map(lambda job: self._run_job(job, mode), jobs))

    def _run_job(self, job: Job, mode: str) -> None:
        if package := job.find_missing_package():
            self._record_result(job, mode, {"skipped": f"{package} is not installed"})
            return
        for attempt in range(1, MAX_CACHE_ATTEMPTS + 1):  # each attempt reserves more memory
            result = self._run_worker(job, mode, attempt)
            self._record_result(job, mode, result)
            if mode == "timed" or "error" not in result or "out of memory" not in result["stderr"]:
                return

    def _run_worker(self, job: Job, mode: str, attempt: int) -> dict:
        options = self.options
        command = [sys.executable, str(Path(__file__).with_name("worker.py")), str(job), mode]
        command += [f"--lock={self.lock_path}", f"--attempt={attempt}"]
        command += [f"--timeout={options.timeout}", f"--duration={options.duration}"]
        command += ["--toy"] * options.toy + ["--no-profile"] * options.no_profile
        # By default every worker would start one compiler process per core.
        environment = {"TORCHINDUCTOR_COMPILE_THREADS": str(max(CPU_COUNT // 4, 1)), **os.environ}
        # Files, since a compiler subprocess that outlives its worker would keep a pipe open.
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            status = subprocess.call(command, stdout=stdout, stderr=stderr, env=environment)
            stdout.seek(0)
            stderr.seek(0)
            lines, log = [line for line in stdout if line.startswith('{"device"')], stderr.read()
        if lines:
            return json.loads(lines[-1]) | {"stderr": log[-3000:]}
        if "Timeout (" in log:
            log = log[log.index("Timeout (") :]
            return {"error": f"exceeded --timeout={options.timeout:g}", "stderr": log[:12000]}
        errors = [line for line in log.splitlines() if "Error:" in line or "Exception:" in line]
        error = errors[-1][:300] if errors else f"exit status {status}"
        return {"error": error, "stderr": log[-12000:]}

    def _record_result(self, job: Job, mode: str, result: dict) -> None:
        record = {"job": str(job), "mode": mode, "toy": self.options.toy} | result
        with self._output_lock:
            self.records.append(record)
            print(format_progress(record), flush=True)
            if self.options.output:
                with self.options.output.open("a") as output_file:
                    output_file.write(json.dumps(record) + "\n")


def has_gpu() -> bool:
    """Asks a subprocess, so that this process holds no CUDA context."""
    script = "import torch; raise SystemExit(not torch.cuda.is_available())"
    return subprocess.call([sys.executable, "-c", script]) == 0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("jobs", nargs="*", default=list(PEER_VARIANTS), metavar="WORKLOAD[:VARIANT]")
    add("--output", type=Path, help="JSON lines to append to; the table includes earlier ones")
    add("--resume", action="store_true", help="skip the jobs that succeeded in --output")
    add("--passes", choices=["both", "cache", "timed", "none"], default="both")
    add("--timeout", type=float, default=240, help="seconds per job, for setup and then on the GPU")
    add("--duration", type=float, default=2, help="minimum seconds of timed steps per job")
    add("--processes", type=int, default=max(CPU_COUNT * 3 // 4, 1), help="concurrent workers")
    add("--no-profile", action="store_true", help="omit the kernel profile")
    add("--toy", action="store_true", help="check the benchmark at toy sizes; needs no GPU")
    options = parser.parse_args()
    try:
        options.jobs = list(dict.fromkeys(job for x in options.jobs for job in parse_jobs(x)))
    except ValueError as error:
        parser.error(str(error))
    return options


def main() -> int:
    options = parse_arguments()
    if options.passes != "none" and not options.toy and not has_gpu():
        print("No CUDA device: GPU benchmarks skipped. --toy runs them at toy sizes on the CPU.")
        return 0
    with tempfile.NamedTemporaryFile() as lock_file:
        runner = Runner(options, lock_file.name)
        previous_count = len(runner.records)
        if options.passes in ("both", "cache"):
            jobs = [j for j in options.jobs if j.compiles_kernels and not j.find_missing_package()]
            jobs.sort(key=lambda job: "liger" in job.features)  # the slowest to compile go first
            runner.run_pass("cache", jobs, options.processes)
        if options.passes in ("both", "timed"):
            runner.run_pass("timed", options.jobs, min(options.processes, 4))
    if any(record["mode"] == "timed" for record in runner.records):
        print(f"\n{format_report(runner.records)}")
    return any("error" in r and r["mode"] == "timed" for r in runner.records[previous_count:])


if __name__ == "__main__":
    sys.exit(main())
