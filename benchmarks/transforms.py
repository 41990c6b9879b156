"""Each transform alone, against the faster of torchvision v2 and Albumentations."""

from benchmarks.harness import ComparisonTable
from benchmarks.recipe_loaders import build_torchvision_transforms
from benchmarks.recipes import SIZES, measure_case, start_peers


def run_suite() -> None:
    table = ComparisonTable("Each transform alone, for 1,000 samples")
    with start_peers() as clients:
        for name in build_torchvision_transforms(SIZES[0]):
            for size in SIZES:
                timings = measure_case(clients, name, size, trial_count=3)
                table.compare_timings(f"{name}, {size}", timings, 2, summary_name=f"{name} alone")
    table.print_rows()
