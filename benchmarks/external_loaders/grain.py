"""Grain, with batches of indices as elements, which avoids its per-element overhead."""

import functools

import grain


def _make_configurations(workload, variant, fetch_batch):
    def iterate_epoch(thread_count):
        # Grain's documentation advises no threads for in-memory data, but NumPy releases the GIL.
        options = grain.ReadOptions(num_threads=thread_count, prefetch_buffer_size=4 * thread_count)
        index_batches = grain.MapDataset.source(workload.sample_index_batches())
        return index_batches.map(fetch_batch).to_iter_dataset(options)

    for thread_count in 0, workload.core_count:
        yield f"{variant}, {thread_count} threads", functools.partial(iterate_epoch, thread_count)


def configure_plain(workload):
    yield from _make_configurations(workload, "float32", workload.gather_from_float32)
    yield from _make_configurations(workload, "uint8", workload.gather_from_uint8)


def configure_augmented(workload):
    yield from _make_configurations(workload, "NumPy windows", workload.augment_batch)
