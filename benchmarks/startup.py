"""The latency of the first batch in a new process, with a cold and with a warm kernel cache."""

import statistics
import tempfile
from typing import NamedTuple

from benchmarks.harness import (
    ComparisonTable,
    compile_bytecode,
    print_table,
    record_result,
    run_python,
)

COLD_TRIAL_COUNT, PAIR_TRIAL_COUNT = 5, 9
MAX_COLD_SECONDS, MIN_WARM_SPEEDUP = 0.3, 3

SCRIPT_TEMPLATE = """
import time
import numpy as np
from datapipe import *

images, labels = np.zeros((640, {image_size}, {image_size}, 3), np.uint8), np.arange(640) % 10
construction_time = time.perf_counter()
dataset = DataSet(images, labels, layout="{layout}", transforms=[{transforms}])
request_time = time.perf_counter()
dataset.next_batch(32)
end_time = time.perf_counter()
print(end_time - request_time, end_time - construction_time)
"""


class Recipe(NamedTuple):
    image_size: int
    layout: str
    transforms: str  # Python source code.


_COMMON_TRANSFORMS = "RandomFlip(), ColorJitter(0.4, 0.4, 0.4), Normalize(0.5, 0.25), Cutout(8)"
SIX_TRANSFORMS = Recipe(256, "NHWC", f"RandomResizedCrop(224), {_COMMON_TRANSFORMS}, MixUp()")
RECIPES = [
    Recipe(32, "NCHW", "RandomCrop(32, 4), RandomFlip(), Normalize(0.5, 0.25)"),
    SIX_TRANSFORMS,
    Recipe(
        256,
        "NCHW",
        f"RandomResizedCrop(224), RandomAffine(15), {_COMMON_TRANSFORMS}, MixUp(), CutMix()",
    ),
]


class StartupTiming(NamedTuple):
    next_batch_seconds: float  # The first `next_batch` call alone.
    first_batch_seconds: float  # From just before `DataSet(...)` to the first batch.
    process_seconds: float


def measure_startup(recipe: Recipe, cache_directory: str | None = None) -> StartupTiming:
    script = SCRIPT_TEMPLATE.format(**recipe._asdict())
    process = run_python(script, cache_directory=cache_directory)
    return StartupTiming(*map(float, process.output.split()), process.seconds)


def compute_medians(timings: list[StartupTiming]) -> StartupTiming:
    return StartupTiming(*map(statistics.median, zip(*timings, strict=True)))


def measure_cold_first_batches() -> None:
    name, rows = "first batch of a recipe, cold cache, compilation included", []
    for recipe in RECIPES:
        timings = [measure_startup(recipe) for _ in range(COLD_TRIAL_COUNT)]
        seconds = compute_medians(timings).next_batch_seconds
        target = f"at most {MAX_COLD_SECONDS} s"
        status = record_result(name, seconds, "{:.2f} s", target, seconds <= MAX_COLD_SECONDS)
        rows.append([recipe.transforms, f"{seconds:.2f}", status])
    title = "The first next_batch call of a process, with a cold kernel cache"
    print_table(title, ("recipe", "seconds", "target"), rows)


def compare_second_process() -> None:
    first_timings, second_timings = [], []
    for _ in range(PAIR_TRIAL_COUNT + 1):
        with tempfile.TemporaryDirectory() as cache_directory:
            first_timings.append(measure_startup(SIX_TRANSFORMS, cache_directory))
            second_timings.append(measure_startup(SIX_TRANSFORMS, cache_directory))
    # The first pair is a warm-up.
    first, second = compute_medians(first_timings[1:]), compute_medians(second_timings[1:])
    table = ComparisonTable("A second process (warm kernel cache), against the first (cold)")
    for name, first_seconds, second_seconds, target in [
        ("first batch", first.first_batch_seconds, second.first_batch_seconds, MIN_WARM_SPEEDUP),
        ("whole process", first.process_seconds, second.process_seconds, None),
    ]:
        row_name = f"six transforms, {name}: second process against the first"
        baseline_timings = {"first process": 1000 * first_seconds}
        table.add_row(row_name, 1000 * second_seconds, baseline_timings, target)
    table.print_rows()


def run_suite() -> None:
    compile_bytecode()
    measure_cold_first_batches()
    compare_second_process()
