"""FFCV, from a file in the page cache: with built-in transforms, and with Numba operations."""

import dataclasses
import functools

import numpy as np
from ffcv.fields import IntField, NDArrayField, RGBImageField
from ffcv.fields.decoders import IntDecoder, NDArrayDecoder, SimpleRGBImageDecoder
from ffcv.loader import Loader, OrderOption
from ffcv.pipeline.allocation_query import AllocationQuery
from ffcv.pipeline.compiler import Compiler
from ffcv.pipeline.operation import Operation
from ffcv.transforms import (
    NormalizeImage,
    RandomHorizontalFlip,
    RandomTranslate,
    ToTensor,
    ToTorchImage,
)
from ffcv.writer import DatasetWriter

from benchmarks.cifar import IMAGE_SIZE, MEAN, OFFSET_COUNT, PADDING, SCALE, SHIFT, STD
from benchmarks.external_loaders.workloads import BATCH_SIZE


class Float32Operation(Operation):
    """An operation that writes float32 samples of the given shape."""

    def __init__(self, *shape):
        super().__init__()
        self._shape = shape

    def declare_state_and_memory(self, state):
        options = {"shape": self._shape, "dtype": np.dtype("float32")}
        return dataclasses.replace(state, jit_mode=True, **options), AllocationQuery(**options)


class _ScaleOperation(Float32Operation):
    def generate_code(self):
        sample_range = Compiler.get_iterator()

        def scale_pixels(rows, result):
            for sample_index in sample_range(len(rows)):
                for pixel in range(rows.shape[1]):
                    result[sample_index, pixel] = rows[sample_index, pixel] * np.float32(1 / 255)
            return result

        scale_pixels.is_parallel = True
        return scale_pixels


class _RecipeOperation(Float32Operation):
    """The whole recipe on padded NCHW samples: crop as uint8, then normalize whole planes."""

    def generate_code(self):
        sample_range, scales, shifts = Compiler.get_iterator(), SCALE.ravel(), SHIFT.ravel()

        def apply_recipe(images, result):
            for sample_index in sample_range(len(images)):
                # `left` is unsigned, so that Numba omits the check for negative indices.
                left, is_flipped = np.uint64(np.random.randint(OFFSET_COUNT)), np.random.randint(2)
                top = np.random.randint(OFFSET_COUNT)
                crop = np.empty((3, IMAGE_SIZE, IMAGE_SIZE), np.uint8)
                for channel in range(3):
                    for row in range(IMAGE_SIZE):
                        source = images[sample_index, channel, top + row]
                        target = crop[channel, row]
                        if is_flipped:
                            for column in range(IMAGE_SIZE):
                                target[column] = source[left + np.uint64(IMAGE_SIZE - 1 - column)]
                        else:
                            for column in range(IMAGE_SIZE):
                                target[column] = source[left + np.uint64(column)]
                planes, output_planes = crop.reshape(3, -1), result[sample_index].reshape(3, -1)
                for channel in range(3):
                    scale, shift = scales[channel], shifts[channel]
                    for pixel in range(IMAGE_SIZE * IMAGE_SIZE):
                        output_planes[channel, pixel] = (
                            np.float32(planes[channel, pixel]) * scale - shift
                        )
            return result

        apply_recipe.is_parallel = True
        return apply_recipe


def _make_field(array):
    return NDArrayField(array.dtype, array.shape[1:]) if array.ndim > 1 else IntField()


def _make_configurations(
    workload, variant, images, labels, make_pipeline, thread_counts, image_field=None
):
    path = str(workload.directory / f"{variant}.beton")
    fields = {"x": image_field or _make_field(images), "y": _make_field(labels)}
    writer = DatasetWriter(path, fields, num_workers=1)
    writer.from_indexed_dataset(list(zip(images, labels, strict=True)), chunksize=1000)
    for thread_count in thread_counts:
        loader = Loader(
            path,
            BATCH_SIZE,
            num_workers=thread_count,
            os_cache=True,
            order=OrderOption.RANDOM,
            drop_last=False,
            pipelines={
                "x": make_pipeline(),
                "y": [NDArrayDecoder() if labels.ndim > 1 else IntDecoder()],
            },
        )
        yield f"{variant}, {thread_count} threads", loader.__iter__


def configure_plain(workload):
    def make_scaling_pipeline():
        return [NDArrayDecoder(), _ScaleOperation(workload.images.shape[1])]

    labels, thread_counts = workload.one_hot_labels, workload.thread_counts
    for variant, images, make_pipeline in [
        ("float32", workload.float_images, lambda: [NDArrayDecoder()]),
        ("uint8", workload.images, make_scaling_pipeline),
    ]:
        yield from _make_configurations(
            workload, variant, images, labels, make_pipeline, thread_counts
        )


def configure_augmented(workload):
    def make_fused_pipeline():
        return [NDArrayDecoder(), _RecipeOperation(3, IMAGE_SIZE, IMAGE_SIZE)]

    def make_builtin_pipeline():
        return [
            SimpleRGBImageDecoder(),
            RandomTranslate(PADDING),
            RandomHorizontalFlip(),
            NormalizeImage(255 * MEAN, 255 * STD, np.float32),
            ToTensor(),
            ToTorchImage(channels_last=False),
        ]

    configure = functools.partial(_make_configurations, workload)
    images, planar_images, labels = workload.images, workload.planar_images, workload.labels
    yield from configure(
        "Numba operation", planar_images, labels, make_fused_pipeline, workload.thread_counts
    )
    raw_field, thread_counts = RGBImageField(write_mode="raw"), [workload.core_count]
    yield from configure(
        "built-in transforms", images, labels, make_builtin_pipeline, thread_counts, raw_field
    )
