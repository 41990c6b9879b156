"""`take`, fused expressions and `stats`, against NumPy, torch and JAX."""

import itertools
from pathlib import Path

import numpy as np
import torch

import datapipe as dp
from benchmarks.harness import (
    MNIST,
    TRIAL_COUNT,
    ComparisonTable,
    measure_interleaved,
    measure_per_call,
    measure_wall_seconds,
    print_table,
    record_result,
)

RNG = np.random.default_rng(0)
# (rows, indices, columns), the minimum speedup, the minimum fraction of a copy's bandwidth
CPU_TAKE_CASES = [
    ((50_000_000, 1_000_000, 8), 1.3, None),
    ((1_000_000, 20_000, 8), 1.3, None),
    ((1_000_000, 20_000, 512), 1, 0.85),
    ((800, 8, 61_400), 1, None),
]
CUDA_TAKE_CASES = [
    ((50_000_000, 1_000_000, 8), 1, None),
    ((1_000_000, 20_000, 512), 1, 0.8),
    ((1_000_000, 500_000, 512), 1, 0.8),
]
PEAKS_NAME = "peaks of 176 x 176 x 100"


def read_last_level_cache_bytes() -> int:
    """Return the size of the largest CPU cache on Linux, and 32 MiB on other systems."""
    paths = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return 1024 * max((int(path.read_text().strip("K\n")) for path in paths), default=32768)


def measure_take(
    row_count, index_count, column_count, xp=np, device="cpu", timer=measure_wall_seconds
):
    call_count = 3 if index_count * column_count > (10**6 if xp is np else 10**8) else 20

    def make_index_source(convert):
        """Return a function that returns indices whose rows have left the cache."""
        array_count = min((TRIAL_COUNT + 1) * call_count, 5 * 10**7 // index_count)
        index_arrays = RNG.integers(0, row_count, (array_count, index_count))
        return itertools.cycle([convert(indices) for indices in index_arrays]).__next__

    array = xp.ones((row_count, column_count), np.float32)
    out = xp.ones((index_count, column_count), np.float32)
    tensor, out_tensor = torch.from_dlpack(array), torch.from_dlpack(out)
    next_indices, next_out_indices, next_xp_indices, next_xp_out_indices = (
        make_index_source(xp.asarray) for _ in range(4)
    )
    next_torch_indices, next_torch_out_indices = (
        make_index_source(lambda indices: torch.tensor(indices, device=device)) for _ in range(2)
    )
    starts = itertools.cycle(range(0, row_count - index_count + 1, index_count))
    # With mode="raise", NumPy fills `out` through a temporary copy.
    take_options = {"mode": "wrap"} if xp is np else {}
    implementations = {
        "datapipe": lambda: dp.take(array, next_indices()),
        "datapipe, out=": lambda: dp.take(array, next_out_indices(), out),
        xp.__name__: lambda: array.take(next_xp_indices(), 0),
        "torch": lambda: tensor.index_select(0, next_torch_indices()),
        f"{xp.__name__}, out=": lambda: array.take(next_xp_out_indices(), 0, out, **take_options),
        "torch, out=": lambda: torch.index_select(
            tensor, 0, next_torch_out_indices(), out=out_tensor
        ),
        "copy": lambda: xp.copyto(out, array[next(starts) :][:index_count]),
        "torch copy": lambda: out_tensor.copy_(tensor[next(starts) :][:index_count]),
    }
    return measure_per_call(implementations, call_count, timer)


def compare_take(cases, cache_bytes, xp=np, **options) -> None:
    table, bandwidth_rows = ComparisonTable("take, float32"), []
    for shape, target, target_fraction in cases:
        timings, name = measure_take(*shape, xp, **options), " x ".join(map(str, shape))
        for suffix in "", ", out=":
            baselines = {key: timings[key] for key in (xp.__name__ + suffix, "torch" + suffix)}
            datapipe_ms = timings["datapipe" + suffix]
            table.add_row(name + suffix, datapipe_ms, baselines, target, f"take, {name}")
        take_ms, copy_ms = timings["datapipe, out="], min(timings["copy"], timings["torch copy"])
        fraction, status = copy_ms / take_ms, ""
        if target_fraction:
            status = record_result(
                f"take, {name}, fraction of copy bandwidth",
                fraction,
                "{:.0%}",
                f"{target_fraction:.0%}",
                fraction >= target_fraction,
            )
        row_count, index_count, column_count = shape
        input_bytes, output_mb = 4 * row_count * column_count, 4 * index_count * column_count / 1e6
        cache_relation = "fits" if input_bytes < cache_bytes else "exceeds"
        bandwidth_rows.append(
            [
                name,
                f"{input_bytes / 1e6:,.0f}, {cache_relation} the cache",
                f"{output_mb:,.1f}",
                f"{output_mb / take_ms:,.1f}",
                f"{output_mb / copy_ms:,.1f}",
                f"{fraction:.0%}",
                status,
            ]
        )
    table.print_rows()
    headers = "input MB", "output MB", "GB/s", "copy GB/s", "fraction", "target"
    print_table("Bandwidth of take", ("rows x indices x columns", *headers), bandwidth_rows)


def compute_scaled_sum(m, v, alpha, beta, axis):
    return alpha * m.sum(axis) + beta * v


def measure_scaled_sum(side_length, dtype, axis, xp=np, timer=measure_wall_seconds):
    shapes = (side_length, side_length), side_length
    m, v = (xp.asarray(RNG.random(shape, dtype)) for shape in shapes)
    tensors = torch.from_dlpack(m), torch.from_dlpack(v)
    fused = dp.fuse(lambda m, v, alpha, beta: compute_scaled_sum(m, v, alpha, beta, axis))
    implementations = {
        "datapipe": lambda: fused(m, v, 0.5, 2.0),
        xp.__name__: lambda: compute_scaled_sum(m, v, 0.5, 2.0, axis),
        "torch": lambda: compute_scaled_sum(*tensors, 0.5, 2.0, axis),
        "reading m": m.view(np.uint32).max,
    }
    return measure_per_call(implementations, min(500, max(2, 10**8 // side_length**2)), timer)


def compare_scaled_sums() -> None:
    table = ComparisonTable("alpha * m.sum(axis) + beta * v")
    side_lengths = 16, 64, 256, 512, 1024, 8192
    for dtype, axis, side_length in itertools.product(("float32", "float64"), (1, 0), side_lengths):
        timings = measure_scaled_sum(side_length, dtype, axis)
        name, datapipe_ms = f"{side_length}, {dtype}, axis {axis}", timings["datapipe"]
        if side_length < 256:
            baselines, summary_name = {"numpy": timings["numpy"]}, "sums below 256, against NumPy"
            table.add_row(name, datapipe_ms, baselines, None, summary_name, call_count=1)
            continue
        for baseline, target, description in [
            ("numpy", 2, "NumPy"),
            ("torch", 1, "torch"),
            ("reading m", None, "one core reading m"),
        ]:
            summary_name = f"sums over axis {axis}, 256 to 8,192, against {description}"
            table.add_row(name, datapipe_ms, {baseline: timings[baseline]}, target, summary_name)
    table.print_rows()


def find_peaks(heat_maps, compute_minimum=lambda values: values.min(0)):
    height, width, channel_count = heat_maps.shape
    values = heat_maps.reshape(-1, channel_count)
    values = values - compute_minimum(values)
    index = (0.38 * (values / (values.sum(0) + 1e-8)) + 0.62).argmax(0)
    return index // width - height // 2, index % width - width // 2


def measure_peaks(xp=np, timer=measure_wall_seconds):
    heat_maps, fused = xp.asarray(RNG.random((176, 176, 100), np.float32)), dp.fuse(find_peaks)
    tensor = torch.from_dlpack(heat_maps)
    implementations = {
        "datapipe": lambda: fused(heat_maps),
        xp.__name__: lambda: find_peaks(heat_maps),
        "torch": lambda: find_peaks(tensor, lambda values: values.amin(0)),
    }
    if xp is np:
        import jax

        jax_array, compiled = jax.numpy.asarray(heat_maps), jax.jit(find_peaks)
        implementations["jax"] = lambda: jax.block_until_ready(compiled(jax_array))
    return measure_per_call(implementations, 5 if xp is np else 20, timer)


def compare_peaks_and_statistics() -> None:
    table = ComparisonTable("Heat map peaks and statistics")
    table.compare_timings(PEAKS_NAME, measure_peaks(), target=5)
    dataset = dp.MnistDataSet(MNIST)
    raw_images, float_images = dataset.raw_images, np.array(dataset.images)
    timings = measure_interleaved(
        {
            "datapipe": dataset.stats,
            "numpy uint8": lambda: (raw_images.mean() / 255, raw_images.std() / 255),
            "numpy preconverted": lambda: (float_images.mean(), float_images.std()),
        }
    )
    for baseline, target, name in [
        ("numpy uint8", 50, "stats() of MNIST, against NumPy"),
        ("numpy preconverted", None, "stats() of MNIST, against NumPy on preconverted float32"),
    ]:
        table.add_row(name, timings["datapipe"], {baseline: timings[baseline]}, target)
    table.print_rows()


def run_suite() -> None:
    compare_take(CPU_TAKE_CASES, read_last_level_cache_bytes())
    compare_scaled_sums()
    compare_peaks_and_statistics()


def run_cuda_suite(cupy, timer) -> None:
    table = ComparisonTable("Fused expressions on CUDA")
    side_lengths = 256, 1024, 8192
    for dtype, axis, side_length in itertools.product(("float32", "float64"), (1, 0), side_lengths):
        timings = measure_scaled_sum(side_length, dtype, axis, cupy, timer)
        del timings["reading m"]
        table.compare_timings(f"sums, {side_length}, {dtype}, axis {axis}", timings, target=1)
    table.compare_timings(PEAKS_NAME, measure_peaks(cupy, timer), target=2)
    table.print_rows()
    cache_bytes = cupy.cuda.Device().attributes["L2CacheSize"]
    compare_take(CUDA_TAKE_CASES, cache_bytes, cupy, device="cuda", timer=timer)
