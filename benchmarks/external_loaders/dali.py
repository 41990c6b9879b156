"""DALI on the CPU. It has no reader for in-memory arrays, so NumPy gathers each batch."""

import functools

import numpy as np
from nvidia.dali import Pipeline, fn, types

from benchmarks.cifar import IMAGE_SIZE, MEAN, OFFSET_COUNT, STD
from benchmarks.external_loaders.workloads import BATCH_SIZE


def view_as_numpy(tensors):
    return np.asarray(tensors.as_tensor())  # `as_array` copies.


def _make_configuration(
    workload, labels, variant, images, transform, thread_count, should_prefetch, layout=""
):
    def iterate_batches():
        for indices in workload.sample_index_batches():
            yield images.take(indices, 0), labels.take(indices, 0)

    def iterate_epoch(pipeline):
        # The source stops at the end of an epoch, and nothing is fetched until the next `run`.
        while True:
            try:
                yield pipeline.run()
            except StopIteration:
                pipeline.reset()
                return

    options = {
        "exec_async": should_prefetch,
        "exec_pipelined": should_prefetch,
        "prefetch_queue_depth": 4 if should_prefetch else 1,
    }
    pipeline = Pipeline(BATCH_SIZE, thread_count, device_id=None, **options)
    with pipeline:
        x, y = fn.external_source(iterate_batches, 2, cycle="raise", layout=[layout], no_copy=True)
        pipeline.set_outputs(transform(x), y)
    pipeline.build()
    name = f"{variant}, {thread_count} threads, {'prefetch' if should_prefetch else 'synchronous'}"
    return name, functools.partial(iterate_epoch, pipeline)


def configure_plain(workload):
    def scale_pixels(x):
        return x * np.float32(1 / 255)

    configure = functools.partial(_make_configuration, workload, workload.one_hot_labels)
    for should_prefetch in True, False:
        yield configure("float32", workload.float_images, lambda x: x, 1, should_prefetch)
    for thread_count in workload.thread_counts:
        yield configure("uint8", workload.images, scale_pixels, thread_count, True)


def configure_augmented(workload):
    def apply_recipe(x):
        crop_positions = np.linspace(0, 1, OFFSET_COUNT).tolist()
        return fn.crop_mirror_normalize(
            x,
            crop=(IMAGE_SIZE, IMAGE_SIZE),
            crop_pos_x=fn.random.uniform(values=crop_positions),
            crop_pos_y=fn.random.uniform(values=crop_positions),
            mirror=fn.random.coin_flip(),
            mean=(255 * MEAN).tolist(),
            std=(255 * STD).tolist(),
            dtype=types.FLOAT,
            output_layout="CHW",
        )

    configure = functools.partial(_make_configuration, workload, workload.labels)
    for thread_count in workload.thread_counts:
        yield configure(
            "padded CHW", workload.planar_images, apply_recipe, thread_count, True, "CHW"
        )
    yield configure("padded CHW", workload.planar_images, apply_recipe, 1, False, "CHW")
    yield configure("padded HWC", workload.padded_images, apply_recipe, 1, True, "HWC")
