"""mlx-data: a buffer of samples, its native crop and flip, and NumPy for the float conversion."""

import functools

import mlx.data as dx

from benchmarks.cifar import IMAGE_SIZE
from benchmarks.external_loaders.workloads import BATCH_SIZE, normalize_pixels, scale_pixels


def _make_buffer(images, labels):
    return dx.buffer_from_vector([{"x": x, "y": y} for x, y in zip(images, labels, strict=True)])


def _make_configurations(variant, buffer, postprocess, thread_counts):
    """Call `postprocess` in the loop, because `key_transform` would copy its result again."""

    def iterate_epoch(thread_count):
        batches = buffer.shuffle().batch(BATCH_SIZE)
        for batch in (
            batches.ordered_prefetch(8, thread_count) if thread_count else batches.to_stream()
        ):
            yield postprocess(batch["x"]), batch["y"]

    for thread_count in thread_counts:
        yield f"{variant}, {thread_count} threads", functools.partial(iterate_epoch, thread_count)


def configure_plain(workload):
    thread_counts = [0, *workload.thread_counts]
    for variant, images, postprocess in [
        ("float32", workload.float_images, lambda x: x),
        ("uint8", workload.images, scale_pixels),
    ]:
        buffer = _make_buffer(images, workload.one_hot_labels)
        yield from _make_configurations(variant, buffer, postprocess, thread_counts)


def configure_augmented(workload):
    def postprocess(x):
        return normalize_pixels(x.transpose(0, 3, 1, 2))

    buffer = _make_buffer(workload.padded_images, workload.labels)
    buffer = buffer.image_random_crop("x", IMAGE_SIZE, IMAGE_SIZE).image_random_h_flip("x", 0.5)
    yield from _make_configurations("padded uint8", buffer, postprocess, workload.thread_counts)

    def iterate_with_key_transform():
        batches = buffer.shuffle().batch(BATCH_SIZE).key_transform("x", postprocess)
        stream = batches.ordered_prefetch(8, workload.core_count)
        return ((batch["x"], batch["y"]) for batch in stream)

    yield f"padded uint8, key_transform, {workload.core_count} threads", iterate_with_key_transform
