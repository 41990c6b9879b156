"""The CUDA targets, against CuPy and torch on device-resident data. Requires a GPU."""

import functools
import time

import cupy
import torch
from torch.nn import functional

import datapipe as dp
from benchmarks import arrays, cifar, cuda_baselines
from benchmarks.augment import MEAN, STD, make_random_samples
from benchmarks.baselines import flatten_raw_images, to_planar_tensor
from benchmarks.epoch import BATCH_SIZES, bind_epochs
from benchmarks.harness import (
    MNIST,
    ComparisonTable,
    measure_interleaved,
    print_table,
    record_result,
)
from benchmarks.internals import keep_samples_on_host

OPTIONS = {"device": "cuda", "framework": "torch"}
PHOTO_COUNT, PHOTO_SIZE, CROP_SIZE, PHOTO_BATCH_SIZE = 4096, 256, 224, 64
RESIZED_CROP = [dp.RandomResizedCrop(CROP_SIZE), dp.RandomFlip(), dp.Normalize(MEAN, STD)]
HEAVY_RECIPE = [
    dp.RandomResizedCrop(CROP_SIZE),
    dp.RandomAffine(15, (0.1, 0.1), (0.9, 1.1)),
    dp.ColorJitter(0.4, 0.4, 0.4),
    dp.CutMix(),
]


def measure_device_seconds(function) -> float:
    """Time `function` between two device synchronizations, to include host and kernel time."""
    cupy.cuda.runtime.deviceSynchronize()
    start_time = time.perf_counter()
    function()
    cupy.cuda.runtime.deviceSynchronize()
    return time.perf_counter() - start_time


def make_torch_epoch(compute_epoch, images, labels, *arguments):
    def iterate_epoch(batch_size):
        order = torch.randperm(len(images), device=images.device)
        x, y = compute_epoch(images, labels, order, *arguments)
        return zip(x.split(batch_size), y.split(batch_size), strict=True)

    return iterate_epoch


def measure_epochs(epochs, batch_size, trial_count=31) -> dict[str, float]:
    return measure_interleaved(bind_epochs(epochs, batch_size), trial_count, measure_device_seconds)


def measure_peak_megabytes(iterate_epoch, resident_bytes: int) -> float:
    """Return the GPU memory of the samples, and of torch's allocations in consecutive epochs."""
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    for _ in range(2):
        for _batch in iterate_epoch(128):
            pass
    return (resident_bytes + torch.cuda.max_memory_allocated() - initial_bytes) / 1e6


def compare_plain_epochs() -> None:
    dataset = dp.MnistDataSet(MNIST, one_hot=True, reshape=True, **OPTIONS)
    images = torch.tensor(flatten_raw_images(dataset)).cuda() / 255
    labels = functional.one_hot(torch.tensor(dataset.raw_labels).long().cuda()).float()
    baseline = make_torch_epoch(cuda_baselines.shuffle_samples, images, labels)
    table = ComparisonTable("A plain MNIST epoch on CUDA", "plain CUDA epoch, against torch")
    for batch_size in BATCH_SIZES:
        timings = measure_epochs({"datapipe": dataset.batches, "torch": baseline}, batch_size)
        table.compare_timings(f"batches({batch_size})", timings, target=1)
    table.print_rows()

    datapipe_mb = measure_peak_megabytes(
        dataset.batches, dataset.raw_images.nbytes + dataset.raw_labels.nbytes
    )
    torch_mb = measure_peak_megabytes(baseline, images.nbytes + labels.nbytes)
    ratio, name = datapipe_mb / torch_mb, "plain CUDA epoch, memory relative to torch"
    status = record_result(name, ratio, "{:.2f}x", "below 1x", ratio < 1)
    print(f"\nMemory: {datapipe_mb:,.0f} MB against {torch_mb:,.0f} MB; target {status}")

    epochs = {name: dataset.with_options(framework=name).batches for name in ("cupy", "jax")}
    rows = [
        [batch_size, *(f"{ms:.3g}" for ms in measure_epochs(epochs, batch_size, 9).values())]
        for batch_size in (128, 1024)
    ]
    print_table("The same epoch in other frameworks", ("batch size", "CuPy ms", "JAX ms"), rows)


def compare_cifar_recipe() -> None:
    images, labels = make_random_samples(cifar.SAMPLE_COUNT, cifar.IMAGE_SIZE)
    options = {"transforms": cifar.make_recipe(), "layout": "NCHW", "dtype": "float16", **OPTIONS}
    inputs = cifar.to_planar(cifar.pad_images(images)), labels, cifar.SCALE, cifar.SHIFT
    tensors = (torch.from_numpy(array).cuda() for array in inputs)
    epochs = {
        "datapipe": dp.DataSet(images, labels, **options).batches,
        "torch.compile": make_torch_epoch(torch.compile(cuda_baselines.augment_cifar), *tensors),
    }
    table = ComparisonTable("The CIFAR recipe on CUDA, float16")
    for batch_size, target in (128, None), (1024, 2):
        name = f"CIFAR recipe on CUDA, batches({batch_size})"
        table.compare_timings(name, measure_epochs(epochs, batch_size), target)
    table.print_rows()


def compare_resampling_recipes() -> None:
    images, labels = make_random_samples(PHOTO_COUNT, PHOTO_SIZE)
    dataset = dp.DataSet(images, labels, layout="NCHW", one_hot=True, **OPTIONS)
    tensors = (
        to_planar_tensor(images).cuda(),
        functional.one_hot(torch.tensor(labels)).float().cuda(),
    )
    measure = functools.partial(measure_epochs, batch_size=PHOTO_BATCH_SIZE, trial_count=9)
    rows = []
    for name, transforms, baseline, max_microseconds in [
        ("resized crop, flip, normalize", RESIZED_CROP, cuda_baselines.augment_resized_crop, 0.6),
        ("resized crop, affine, jitter, CutMix", HEAVY_RECIPE, cuda_baselines.augment_heavily, 2.2),
    ]:
        epochs = {
            "datapipe": dataset.with_options(transforms=transforms).batches,
            "torch.compile": make_torch_epoch(torch.compile(baseline), *tensors, CROP_SIZE),
        }
        datapipe_us, torch_us = (1000 * ms / PHOTO_COUNT for ms in measure(epochs).values())
        target = f"at most {max_microseconds} µs", datapipe_us <= max_microseconds
        status = record_result(f"{name} on CUDA", datapipe_us, "{:.2f} µs", *target)
        rows.append([name, f"{datapipe_us:.2f}", f"{torch_us:.2f}", status])
    headers = "recipe", "datapipe µs", "torch.compile µs", "target"
    print_table(f"One image, from {PHOTO_SIZE} to {CROP_SIZE} pixels", headers, rows)

    cropped = dp.DataSet(*make_random_samples(PHOTO_COUNT, CROP_SIZE), layout="NCHW", **OPTIONS)
    epochs = {
        "recipe": dataset.with_options(transforms=HEAVY_RECIPE).batches,
        "crop": dataset.with_options(transforms=HEAVY_RECIPE[:1]).batches,
        **{repr(t): cropped.with_options(transforms=[t]).batches for t in HEAVY_RECIPE[1:]},
    }
    recipe_ms, *stage_ms = measure(epochs).values()
    ratio, name = recipe_ms / sum(stage_ms), "a CUDA recipe, relative to the sum of its stages"
    print(
        f"\n{name}: {ratio:.2f}x;",
        record_result(name, ratio, "{:.2f}x", "at most 1.5x", ratio <= 1.5),
    )


def compare_host_resident_epochs() -> None:
    """Measure what the transfer adds to a step that waits for its result, as `loss.item()` does."""
    samples = make_random_samples(2 * PHOTO_COUNT, PHOTO_SIZE)
    resident, staged = (dp.DataSet(*samples, dtype="uint8", **OPTIONS) for _ in range(2))
    with keep_samples_on_host():
        staged.next_batch(1)
    matrix = torch.ones(4096, 4096, device="cuda")
    epochs, rows = {"resident": resident.batches, "staged": staged.batches}, []
    for name, step in (
        ("none", None),
        ("matrix product", lambda x, y: (matrix @ matrix)[0, 0].item()),
    ):
        timings = measure_interleaved(bind_epochs(epochs, 128, step), 5, measure_device_seconds)
        bandwidth = samples[0].nbytes / timings["staged"] / 1e6
        rows.append([name, *(f"{value:.1f}" for value in (*timings.values(), bandwidth))])
    headers = "step", "on the GPU, ms", "on the host, ms", "GB/s from the host"
    print_table(f"An epoch of {samples[0].nbytes / 1e9:.1f} GB", headers, rows)


def run_suite() -> None:
    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(), "CuPy", cupy.__version__)
    compare_plain_epochs()
    compare_cifar_recipe()
    compare_resampling_recipes()
    compare_host_resident_epochs()
    arrays.run_cuda_suite(cupy, measure_device_seconds)
