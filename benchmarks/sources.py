"""Loading each format with a cold and with a warm cache, and epochs from a mapped file."""

import functools
import gzip
import io
import itertools
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

import datapipe as dp
from benchmarks.baselines import flatten_raw_images
from benchmarks.epoch import bind_epochs
from benchmarks.harness import MNIST, ComparisonTable, consume_batches, measure_interleaved

RNG = np.random.default_rng(0)


def compare_loads(table, name, path, baselines, targets, trial_count=5, **options):
    """Add rows for a first load, into an empty cache, and for a second load, from the cache."""

    def load_dataset(cache_name):
        os.environ["DATAPIPE_CACHE"] = str(path.parent / cache_name)
        return dp.load(path, **options).raw_images.max()  # The baselines also read every pixel.

    trial_indices = itertools.count()
    loads = {
        "first load": lambda: load_dataset(f"cold/{next(trial_indices)}"),
        "second load": lambda: load_dataset("warm"),
    }
    with mock.patch.dict(os.environ):
        timings = measure_interleaved(loads | baselines, trial_count)
    baseline_timings = {baseline: timings[baseline] for baseline in baselines}
    for load_name, target in zip(loads, targets, strict=True):
        table.add_row(f"{name}, {load_name}", timings[load_name], baseline_timings, target)
    shutil.rmtree(path.parent / "cold")


def compare_idx(table):
    def load_with_numpy():
        for name, offset in ("train-images-idx3", 16), ("train-labels-idx1", 8):
            path = MNIST / f"{name}-ubyte.gz"
            np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=offset)

    implementations = {"datapipe": lambda: dp.load(MNIST), "gzip + numpy": load_with_numpy}
    table.compare_timings("gzipped IDX, 60,000 images", measure_interleaved(implementations), 2)


def make_image_folder_baselines(root, *image_transforms):
    """Iterate once over torchvision's `ImageFolder(root)`."""
    import torch
    from torchvision import datasets, transforms

    def load_images():
        transform = transforms.Compose([*image_transforms, transforms.PILToTensor()])
        dataset = datasets.ImageFolder(root, transform, loader=datasets.folder.pil_loader)
        batch_size = 32 if image_transforms else 256
        consume_batches(torch.utils.data.DataLoader(dataset, batch_size, num_workers=2))

    return {"ImageFolder, 2 workers": load_images}


def save_images(root, images, suffix):
    for index, image in enumerate(images):
        class_directory = root / str(index % 10)
        class_directory.mkdir(parents=True, exist_ok=True)
        image.save(class_directory / f"{index}{suffix}", quality=90)


def make_synthetic_photo():
    """Return smooth gradients plus noise, which compress at about the ratio of a photograph."""
    gradients = Image.fromarray(RNG.integers(0, 240, (24, 32, 3), np.uint8)).resize((1600, 1200))
    return Image.fromarray(gradients + RNG.integers(0, 12, (1200, 1600, 1), np.uint8))


def compare_image_directories(table, directory, mnist):
    from torchvision import transforms

    root = directory / "png"
    save_images(root, map(Image.fromarray, mnist.raw_images[:10_000, ..., 0]), ".png")
    compare_loads(table, "10,000 PNGs of 28 x 28", root, make_image_folder_baselines(root), (2, 10))

    root = directory / "jpeg"
    save_images(root, (make_synthetic_photo() for _ in range(200)), ".jpg")
    resize = transforms.Resize(128), transforms.CenterCrop(128)
    baselines = make_image_folder_baselines(root, *resize)
    compare_loads(table, "200 JPEGs of 1,200 x 1,600 to 128", root, baselines, (2, 10), size=128)


def compare_hugging_face(table, directory, mnist):
    import datasets

    def encode_png(pixels):
        Image.fromarray(pixels[..., 0]).save(buffer := io.BytesIO(), "PNG")
        return {"bytes": buffer.getvalue(), "path": None}

    datasets.disable_progress_bars()
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(10))
    columns = {
        "image": list(map(encode_png, mnist.raw_images[:20_000])),
        "label": mnist.raw_labels[:20_000],
    }
    datasets.Dataset.from_dict(columns, features).save_to_disk(path := directory / "saved")

    def load_with_datasets(batch_size):
        consume_batches(datasets.load_from_disk(path).with_format("numpy").iter(batch_size))

    baselines = {
        f"datasets, batch {batch_size}": functools.partial(load_with_datasets, batch_size)
        for batch_size in (256, 20_000)
    }
    compare_loads(table, "Hugging Face, 20,000 PNGs", path, baselines, (1.5, None), trial_count=3)


def compare_csv(table, directory, mnist):
    import pandas

    frame = pandas.DataFrame(flatten_raw_images(mnist)).add_prefix("pixel")
    frame.insert(0, "label", mnist.raw_labels)
    frame.to_csv(path := directory / "train.csv", index=False)

    def load_with_pandas(engine):
        return pandas.read_csv(path, engine=engine).to_numpy(np.uint8)

    baselines = {
        f"pandas, {engine}": functools.partial(load_with_pandas, engine)
        for engine in ("c", "pyarrow")
    }
    compare_loads(table, "CSV, 60,000 rows", path, baselines, (1.5, None))


def compare_mapped_epochs(table, directory, mnist):
    for images in mnist.raw_images, RNG.integers(0, 256, (100_000, 64, 64, 3), np.uint8):
        dataset = dp.DataSet(images, np.arange(len(images)) % 10)
        dataset.save(path := directory / "packed.arrow")
        epochs = {"datapipe": dp.load(path).batches, "in memory": dataset.batches}
        timings = measure_interleaved(bind_epochs(epochs, 128))
        name = f"an epoch of {images.nbytes / 1e6:,.0f} MB, mapped"
        table.compare_timings(name, timings, target=round(1 / 1.3, 2))


def run_suite() -> None:
    table, mnist = ComparisonTable("Sources"), dp.MnistDataSet(MNIST)
    compare_idx(table)
    benchmarks = compare_image_directories, compare_hugging_face, compare_csv, compare_mapped_epochs
    for run_benchmark in benchmarks:
        with tempfile.TemporaryDirectory() as directory:
            run_benchmark(table, Path(directory), mnist)
    table.print_rows()
