"""The worker process of each loader in the `photos` suite.

A loader yields a name and an epoch function for each of its configurations. Each applies
RandomResizedCrop(224) with antialiasing, a random flip and normalization, and gives float32 NCHW.
A worker's environment has only NumPy and its own loader, so imports are local.
"""

import contextlib
import dataclasses
import functools
import gc
import importlib.metadata
import math
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.external_loaders.worker import process_requests, wait_until_idle

OUTPUT_SIZE, PACKED_SIZE, PACKED_QUALITY = 224, 512, 90
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


@dataclasses.dataclass
class Workload:
    directory: str  # Has a subdirectory for each class.
    output_directory: str
    image_count: int
    batch_size: int
    core_count: int


def configure_datapipe(workload, form):
    import datapipe as dp

    path, options = workload.directory, {"decode": form}
    if form == "tiled":
        path, options = Path(workload.output_directory, "tiled.arrow"), {"decode": "per_batch"}
        dp.load(workload.directory).save(path, max_size=PACKED_SIZE, quality=PACKED_QUALITY)
    transforms = [dp.RandomResizedCrop(OUTPUT_SIZE), dp.RandomFlip(), dp.Normalize(MEAN, STD)]
    dataset = dp.load(path, layout="NCHW", transforms=transforms, one_hot=False, **options)
    yield form, lambda: (x for x, _ in dataset.batches(workload.batch_size))


def configure_torchvision(workload, decoder):
    import torch
    from PIL import Image
    from torchvision import datasets, io
    from torchvision.transforms import v2

    scale, shift = (torch.from_numpy(a).reshape(3, 1, 1) for a in (1 / (255 * STD), MEAN / STD))
    steps = [v2.RandomResizedCrop(OUTPUT_SIZE), v2.RandomHorizontalFlip(), v2.PILToTensor()]

    def load_reduced(path):
        image = Image.open(path)
        # The smallest crop, 8% of the area at 3:4, still covers the output.
        scale = OUTPUT_SIZE / math.sqrt(0.08 * 0.75 * image.width * image.height)
        image.draft("RGB", (math.ceil(scale * image.width), math.ceil(scale * image.height)))
        return image.convert("RGB")

    loaders = {
        "draft": load_reduced,
        "decode_image": functools.partial(io.decode_image, mode="RGB"),
        "Pillow": lambda path: Image.open(path).convert("RGB"),
    }

    def normalize(x):
        return x.to(torch.float32, memory_format=torch.contiguous_format).mul_(scale).sub_(shift)

    def iterate_epoch(loader, finish):
        return (finish(x) for x, _ in loader)

    torch.set_num_threads(1)  # The workers use every core.
    for name, transform, finish in [
        ("float32 from the workers", v2.Compose([*steps, normalize]), lambda x: x),
        ("uint8 from the workers", v2.Compose(steps), normalize),
    ]:
        loader = torch.utils.data.DataLoader(
            datasets.ImageFolder(workload.directory, transform, loader=loaders[decoder]),
            workload.batch_size,
            shuffle=True,
            num_workers=workload.core_count,
            persistent_workers=True,
            multiprocessing_context="fork",
        )
        yield name, functools.partial(iterate_epoch, loader, finish)


def configure_dali(workload, _):
    from nvidia.dali import Pipeline, fn, types

    def iterate_epoch(pipeline):
        for _ in range(workload.image_count // workload.batch_size):
            yield np.asarray(pipeline.run()[0].as_tensor())

    for uses_fast_idct in False, True:
        pipeline = Pipeline(workload.batch_size, workload.core_count, device_id=None)
        with pipeline:
            files, labels = fn.readers.file(file_root=workload.directory, shuffle_after_epoch=True)
            x = fn.decoders.image_random_crop(files, device="cpu", use_fast_idct=uses_fast_idct)
            x = fn.resize(x, size=(OUTPUT_SIZE, OUTPUT_SIZE))
            x = fn.crop_mirror_normalize(
                x,
                mirror=fn.random.coin_flip(),
                mean=(255 * MEAN).tolist(),
                std=(255 * STD).tolist(),
                dtype=types.FLOAT,
                output_layout="CHW",
            )
            pipeline.set_outputs(x, labels)
        pipeline.build()
        yield f"use_fast_idct={uses_fast_idct}", functools.partial(iterate_epoch, pipeline)


def configure_ffcv(workload, _):
    from ffcv import transforms
    from ffcv.fields import IntField, RGBImageField
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.pipeline.compiler import Compiler
    from ffcv.writer import DatasetWriter
    from torchvision.datasets import ImageFolder

    from benchmarks.external_loaders.ffcv import Float32Operation

    class FlipAndNormalize(Float32Operation):
        def generate_code(self):
            sample_range, scales, shifts = Compiler.get_iterator(), 1 / (255 * STD), MEAN / STD

            def flip_and_normalize(images, result):
                for index in sample_range(len(images)):
                    is_flipped = np.random.randint(2)
                    for row in range(OUTPUT_SIZE):
                        source = images[index, row].reshape(-1)
                        for channel in range(3):
                            scale, shift = scales[channel], shifts[channel]
                            target = result[index, channel, row]
                            if is_flipped:
                                for column in range(OUTPUT_SIZE):
                                    value = source[3 * (OUTPUT_SIZE - 1 - column) + channel]
                                    target[column] = np.float32(value) * scale - shift
                            else:
                                for column in range(OUTPUT_SIZE):
                                    value = source[3 * column + channel]
                                    target[column] = np.float32(value) * scale - shift
                return result

            flip_and_normalize.is_parallel = True
            return flip_and_normalize

    def iterate_epoch(loader):
        return (x for x, _ in loader)

    path = str(Path(workload.output_directory, "photos.beton"))
    image_field = RGBImageField("jpg", max_resolution=PACKED_SIZE, jpeg_quality=PACKED_QUALITY)
    writer = DatasetWriter(
        path, {"x": image_field, "y": IntField()}, num_workers=workload.core_count
    )
    writer.from_indexed_dataset(ImageFolder(workload.directory))
    variants = {
        "Numba operation": [FlipAndNormalize(3, OUTPUT_SIZE, OUTPUT_SIZE)],
        "built-in transforms, channels last": [
            transforms.RandomHorizontalFlip(),
            transforms.NormalizeImage(255 * MEAN, 255 * STD, np.float32),
            transforms.ToTensor(),
            transforms.ToTorchImage(),
        ],
    }
    for name, operations in variants.items():
        decoder = RandomResizedCropRGBImageDecoder((OUTPUT_SIZE, OUTPUT_SIZE))
        loader = Loader(
            path,
            workload.batch_size,
            num_workers=workload.core_count,
            os_cache=True,
            order=OrderOption.RANDOM,
            pipelines={"x": [decoder, *operations], "y": [IntDecoder()]},
        )
        yield name, functools.partial(iterate_epoch, loader)


class PhotoWorker:
    def __init__(self, loader: str, package: str) -> None:
        self.version = importlib.metadata.version(package)
        self._configure = globals()[f"configure_{loader}"]
        self._epochs = {}

    def measure_idle_time(self):
        return contextlib.nullcontext()

    def select_configuration(self, key: str, variant: str, workload_fields: dict) -> dict:
        """Validate and time each configuration, keep the fastest as `key`, and return the times."""
        workload, seconds, epochs = Workload(**workload_fields), {}, {}
        for name, epoch in self._configure(workload, variant):
            _validate_epoch(workload, epoch)  # It also compiles code and starts workers.
            wait_until_idle()
            self._epochs[key] = epochs[name] = workload, epoch
            seconds[name] = self.measure_epoch(key, 0)
        self._epochs[key] = epochs[min(seconds, key=seconds.get)]
        del epochs
        gc.collect()
        return seconds

    def measure_epoch(self, key: str, step_seconds_per_image: float) -> float:
        """Return an epoch's seconds, for a consumer whose step holds the GIL for this long."""
        workload, epoch = self._epochs[key]
        start_time = time.perf_counter()
        for x in epoch():
            deadline = time.perf_counter() + step_seconds_per_image * len(x)
            while time.perf_counter() < deadline:
                pass
        seconds = time.perf_counter() - start_time
        # Some loaders prefetch the next epoch's first batches, which would otherwise be free.
        return seconds + wait_until_idle() / workload.core_count


def _validate_epoch(workload, epoch) -> None:
    image_count, channel_means = 0, []
    for x in map(np.asarray, epoch()):
        if x.dtype != np.float32 or x.shape[1:] != (3, OUTPUT_SIZE, OUTPUT_SIZE):
            raise ValueError(f"expected float32 NCHW batches, got {x.dtype} {x.shape}")
        image_count += len(x)
        channel_means.append(x.mean(axis=(0, 2, 3)))
        if not 0.1 < x.std() < 2:
            raise ValueError(f"expected normalized pixels, got a std of {x.std()}")
    if image_count != workload.image_count or abs(np.mean(channel_means)) > 1:
        raise ValueError(
            f"expected {workload.image_count} images with a mean near 0, "
            f"got {image_count} with {np.mean(channel_means)}"
        )


if __name__ == "__main__":
    process_requests(PhotoWorker, *sys.argv[1:])
