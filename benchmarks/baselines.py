"""Optimized NumPy, torch, torchvision and JAX baselines.

Each `make_*_baselines` function returns epoch functions by name. An epoch function takes
`batch_size` and returns the batches of one new shuffle. Work that can be done once, such as
conversion, padding, one-hot encoding and the copy to the device, is done here and is not timed.
"""

import functools
import gzip
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from benchmarks import cifar
from benchmarks.internals import get_thread_limit


def flatten_raw_images(dataset) -> np.ndarray:
    return dataset.raw_images.reshape(len(dataset), -1)


def make_indexing_baselines(images, labels, class_count, dtype="float32", xp=np, device="cpu"):
    """Index raw and preconverted rows with `xp` (NumPy or CuPy) and with torch.

    Labels are one-hot if `class_count` is set.
    """
    scale = 1 / np.iinfo(images.dtype).max if images.dtype.kind == "u" else None
    if class_count:
        one_hot = np.zeros((len(labels), class_count), np.float32)
        one_hot[np.arange(len(labels)), labels] = 1
        labels = one_hot
    if scale and images.dtype != dtype:
        variants = {"preconverted": ((images * np.float32(scale)).astype(dtype), None)}
        variants[images.dtype.name] = (images, scale)
    else:
        variants = {"preconverted": (images.astype(dtype), None)}
    baselines = {}
    for name, (rows, factor) in variants.items():
        arrays = xp.asarray(rows), xp.asarray(labels)
        tensors = [torch.tensor(array, device=device) for array in (rows, labels)]
        baselines[f"{xp.__name__} {name}"] = functools.partial(
            _iterate_with_take, xp, *arrays, factor, dtype
        )
        baselines[f"torch {name}"] = functools.partial(
            _iterate_with_index_select, *tensors, factor, dtype
        )
    return baselines


def _iterate_with_take(xp, images, labels, scale, dtype, batch_size):
    order = xp.random.permutation(len(images))
    for start in range(0, len(images), batch_size):
        indices = order[start : start + batch_size]
        x = images.take(indices, axis=0)
        if scale:
            x = x.astype(dtype)
            x *= scale
        yield x, labels.take(indices, axis=0)


def _iterate_with_index_select(images, labels, scale, dtype, batch_size):
    dtype = getattr(torch, dtype)
    for indices in torch.randperm(len(images), device=images.device).split(batch_size):
        x = images.index_select(0, indices)
        if scale:
            x = x.to(dtype).mul_(scale)
        yield x, labels.index_select(0, indices)


def make_torch_baselines(dataset):
    """Index the flattened images and int64 labels of `dataset` with torch."""
    images, labels = flatten_raw_images(dataset), dataset.raw_labels.astype(int)
    baselines = make_indexing_baselines(images, labels, class_count=None)
    return {name: epoch for name, epoch in baselines.items() if name.startswith("torch")}


def make_jax_baselines(dataset):
    """Make one compiled call per batch, with indices sliced on the host or on the device."""
    import jax

    raw_images, labels = flatten_raw_images(dataset), dataset.raw_labels.astype(np.int32)
    rng = np.random.default_rng(0)

    @jax.jit
    def gather_batch(images, labels, indices):
        x, y = (array.at[indices].get(mode="promise_in_bounds") for array in (images, labels))
        return x * np.float32(1 / 255) if x.dtype == np.uint8 else x, y

    @functools.partial(jax.jit, static_argnums=4)
    def gather_next_batch(images, labels, order, start, row_count):
        indices = jax.lax.dynamic_slice(order, [start], [row_count])
        return gather_batch(images, labels, indices), start + row_count

    def iterate_with_host_indices(images, labels, batch_size):
        order = rng.permutation(len(images)).astype(np.int32)
        for start in range(0, len(order), batch_size):
            yield gather_batch(images, labels, order[start : start + batch_size])

    def iterate_with_device_indices(images, labels, batch_size):
        order, device_start = jax.device_put((rng.permutation(len(images)), np.int32(0)))
        for start in range(0, len(order), batch_size):
            row_count = min(batch_size, len(order) - start)
            batch, device_start = gather_next_batch(images, labels, order, device_start, row_count)
            yield batch

    variants = {"uint8": raw_images, "preconverted": raw_images * np.float32(1 / 255)}
    epochs = {"host": iterate_with_host_indices, "device": iterate_with_device_indices}
    return {
        f"jax {name}, {location} indices": functools.partial(epoch, *jax.device_put((rows, labels)))
        for name, rows in variants.items()
        for location, epoch in epochs.items()
    }


def make_dataloader_baselines(directory):
    """Load torchvision's MNIST with a DataLoader, for each worker count that can be fastest."""
    from torchvision import datasets, transforms

    with tempfile.TemporaryDirectory() as root:
        raw_directory = Path(root, "MNIST", "raw")
        raw_directory.mkdir(parents=True)
        for path in directory.glob("*.gz"):
            (raw_directory / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
        dataset = datasets.MNIST(root, transform=transforms.ToTensor())

    @functools.cache  # The loader's worker processes persist between epochs.
    def get_loader(worker_count, batch_size):
        options = {"num_workers": worker_count, "persistent_workers": worker_count > 0}
        return torch.utils.data.DataLoader(dataset, batch_size, shuffle=True, **options)

    return {
        f"DataLoader, {count} workers": functools.partial(get_loader, count) for count in (0, 1, 2)
    }


def to_planar_tensor(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()


def make_cifar_baselines(images, labels):
    """Gather each batch from sliding windows over padded, flipped NCHW images."""
    flip_stack = cifar.stack_flips(cifar.to_planar(cifar.pad_images(images)))
    rng = np.random.default_rng(0)

    def iterate_epoch(crops, from_numpy, to_float, batch_size):
        flips, tops, lefts = cifar.sample_crop_parameters(len(labels), rng)
        crop_indices = from_numpy(np.stack([flips, rng.permutation(len(labels)), tops, lefts]))
        y, scale, shift = map(from_numpy, (labels, cifar.SCALE, cifar.SHIFT))
        for start in range(0, len(labels), batch_size):
            batch_indices = tuple(crop_indices[:, start : start + batch_size])
            x = to_float(crops[batch_indices])
            x *= scale
            x -= shift
            yield x, y[batch_indices[1]]

    array_crops = cifar.view_array_crops(flip_stack)
    tensor_crops = cifar.view_tensor_crops(torch.from_numpy(flip_stack))
    return {
        "numpy": functools.partial(
            iterate_epoch, array_crops, np.asarray, lambda x: x.astype(np.float32)
        ),
        "torch": functools.partial(
            iterate_epoch, tensor_crops, torch.from_numpy, torch.Tensor.float
        ),
    }


def _scale_pixels(x):
    return x.float().mul_(1 / 255)


def make_per_sample_baselines(images, labels, transform, postprocess=lambda x: x):
    """Call `transform` on each uint8 tensor, on torch's threads and on a thread pool."""
    labels = torch.from_numpy(labels)
    variants = {
        "planar": to_planar_tensor(images),
        "channels last": torch.from_numpy(images).permute(0, 3, 1, 2),
    }
    thread_count = get_thread_limit()
    pool = ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=[1])

    def iterate_epoch(source, map_function, batch_size):
        def make_batch(indices):
            x = torch.stack([transform(source[index]) for index in indices.tolist()])
            return postprocess(_scale_pixels(x)), labels[indices]

        torch.set_num_threads(thread_count)
        return map_function(make_batch, torch.randperm(len(source)).split(batch_size))

    return {
        f"torchvision, {name}{suffix}": functools.partial(iterate_epoch, source, map_function)
        for name, source in variants.items()
        for suffix, map_function in (("", map), (", pool", pool.map))
    }


def make_per_batch_baselines(images, labels, transform, accepts_uint8=False):
    """Call `transform(x, y)` once per batch, from uint8 and from preconverted float32 images."""
    labels, raw_images = torch.from_numpy(labels), to_planar_tensor(images)

    def iterate_epoch(source, preprocess, batch_size):
        for indices in torch.randperm(len(source)).split(batch_size):
            x, y = transform(preprocess(source.index_select(0, indices)), labels[indices])
            yield (x if x.is_floating_point() else _scale_pixels(x)).contiguous(), y

    variants = {
        "preconverted": (raw_images / 255, lambda x: x),
        "uint8": (raw_images, _scale_pixels),
    }
    if accepts_uint8:
        variants["uint8, scaled last"] = raw_images, lambda x: x
    return {
        f"batched, {name}": functools.partial(iterate_epoch, *arguments)
        for name, arguments in variants.items()
    }
