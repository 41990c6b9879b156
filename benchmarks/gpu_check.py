"""Run all checks that require a real GPU: `python benchmarks/gpu_check.py [STEP ...]`.

Requires the cuda12 or cuda13, dev and bench extras, and a CUDA build of torch. Each step runs in a
separate process, so that a crash in one step does not prevent the others.
"""

import argparse
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTEST = [sys.executable, "-m", "pytest", "-q", "--gpu"]
SANITIZER = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
STEP_TIMEOUT_SECONDS = 240
STEPS = {
    "tests": [*PYTEST, "-m", "cuda"],
    "streams": [*PYTEST, "tests/devices/test_real_streams.py"],
    "speed": [sys.executable, "-m", "benchmarks", "cuda"],
    "sanitizer": [
        SANITIZER,
        "--error-exitcode",
        "1",
        *PYTEST,
        "--no-pool",
        "-m",
        "cuda",
        "tests/kernels",
        "tests/arrays",
        "tests/transforms",
    ],
}


def run_step(name: str) -> str:
    print(f"\n=== {name}", flush=True)
    start_time = time.perf_counter()
    try:
        exit_status = subprocess.run(STEPS[name], cwd=ROOT, timeout=STEP_TIMEOUT_SECONDS).returncode
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"FAILED: {error}"
    return f"{'FAILED' if exit_status else 'passed'} in {time.perf_counter() - start_time:.0f} s"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=", ".join(STEPS))
    names = parser.parse_args().steps or list(STEPS)
    if unknown := set(names) - set(STEPS):
        parser.error(f"STEP must be one of {list(STEPS)}, got {unknown.pop()!r}")
    results = {name: run_step(name) for name in names}
    print("", *(f"{name}: {result}" for name, result in results.items()), sep="\n")
    sys.exit(any(result.startswith("FAILED") for result in results.values()))
