"""Run the CPU suites, or the named suites. The exit status is 1 if a target is missed."""

import importlib
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks import harness

DEFAULT_SUITES = [
    "epoch",
    "process",
    "shapes",
    "fields",
    "arrays",
    "augment",
    "recipes",
    "transforms",
    "startup",
    "sources",
    "loops",
    "stopwatch",
    "one_core",
    "external_loaders",
]
OPTIONAL_SUITES = ["cuda", "large", "photos"]


def run_suite(name: str) -> list[harness.Result]:
    importlib.import_module(f"benchmarks.{name}").run_suite()
    return harness.results


def main() -> int:
    results = []
    for name in harness.parse_names("benchmarks", __doc__, DEFAULT_SUITES, OPTIONAL_SUITES):
        # One process per suite, so that suites share no threads or allocator state.
        with ProcessPoolExecutor(1) as executor:
            results += executor.submit(run_suite, name).result()
    print()
    harness.print_environment("numpy", "torch", "torchvision", "jax", "llvmlite")
    print(f"\n{harness.format_summary(results)}")
    return harness.get_exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
