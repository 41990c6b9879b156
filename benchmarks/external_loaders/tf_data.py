"""tf.data, mapping over batches of indices, with the data in `tf.Variable`s."""

import numpy as np
import tensorflow as tf

from benchmarks.cifar import IMAGE_SIZE, OFFSET_COUNT, PADDING, SCALE, SHIFT
from benchmarks.external_loaders.workloads import BATCH_SIZE


def view_as_numpy(tensor):
    return np.asarray(memoryview(tensor))  # `numpy()` copies.


def _make_configurations(workload, variant, fetch_batch, include_serial=True):
    def shuffle_indices(_):
        order = tf.random.shuffle(tf.range(len(workload)))
        full_length = len(workload) // BATCH_SIZE * BATCH_SIZE
        batches = tf.data.Dataset.from_tensor_slices(
            tf.reshape(order[:full_length], (-1, BATCH_SIZE))
        )
        remainder = tf.data.Dataset.from_tensors(order[full_length:])
        return batches.concatenate(remainder) if full_length < len(workload) else batches

    indices, options = tf.data.Dataset.range(1).flat_map(shuffle_indices), tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    parallel_dataset = (
        indices.map(fetch_batch, workload.core_count, deterministic=False)
        .prefetch(8)
        .with_options(options)
    )
    yield f"{variant}, {workload.core_count} calls, prefetch", lambda: parallel_dataset
    if include_serial:
        serial_dataset = indices.map(fetch_batch).with_options(options)
        yield f"{variant}, serial", lambda: serial_dataset
        autotuned_dataset = indices.map(
            fetch_batch, tf.data.AUTOTUNE, deterministic=False
        ).prefetch(tf.data.AUTOTUNE)
        yield f"{variant}, AUTOTUNE", lambda: autotuned_dataset


def configure_plain(workload):
    raw_images, float_images, one_hot_labels = map(
        tf.Variable, (workload.images, workload.float_images, workload.one_hot_labels)
    )

    def gather_from_float32(indices):
        return tf.gather(float_images, indices), tf.gather(one_hot_labels, indices)

    def gather_from_uint8(indices):
        x = tf.cast(tf.gather(raw_images, indices), tf.float32) * (1 / 255)
        return x, tf.gather(one_hot_labels, indices)

    yield from _make_configurations(workload, "float32", gather_from_float32)
    yield from _make_configurations(workload, "uint8", gather_from_uint8, include_serial=False)


def configure_augmented(workload):
    flip_stack = tf.Variable(workload.flip_stack.reshape(-1, *workload.planar_images.shape[1:]))
    padded_images, labels = tf.Variable(workload.padded_images), tf.Variable(workload.labels)

    def sample_crop_parameters(indices):
        sample_count = tf.shape(indices)[0]
        return [
            tf.random.uniform([sample_count], 0, stop, tf.int32)
            for stop in (2, OFFSET_COUNT, OFFSET_COUNT)
        ]

    @tf.function(jit_compile=True)
    def crop_and_normalize(x, tops, lefts):
        x = tf.gather(x, tops[:, None] + tf.range(IMAGE_SIZE), axis=2, batch_dims=1)
        x = tf.gather(x, lefts[:, None] + tf.range(IMAGE_SIZE), axis=3, batch_dims=1)
        return tf.cast(x, tf.float32) * SCALE - SHIFT

    def fetch_with_xla(indices):
        flips, tops, lefts = sample_crop_parameters(indices)
        x = tf.gather(flip_stack, indices + len(workload) * flips)
        return crop_and_normalize(x, tops, lefts), tf.gather(labels, indices)

    def fetch_with_crop_and_resize(indices):
        flips, tops, lefts = sample_crop_parameters(indices)
        last_index = IMAGE_SIZE - 1
        corners = [
            tops,
            lefts + last_index * flips,
            tops + last_index,
            lefts + last_index * (1 - flips),
        ]
        boxes = tf.cast(tf.stack(corners, 1), tf.float32) / (last_index + 2 * PADDING)
        x = tf.image.crop_and_resize(
            padded_images, boxes, indices, (IMAGE_SIZE, IMAGE_SIZE), "nearest"
        )
        return tf.transpose(x, (0, 3, 1, 2)) * SCALE - SHIFT, tf.gather(labels, indices)

    yield from _make_configurations(workload, "XLA gathers", fetch_with_xla)
    yield from _make_configurations(
        workload, "crop_and_resize", fetch_with_crop_and_resize, include_serial=False
    )
