"""Decoding many images on all cores, into a file."""

import collections
import contextlib
import itertools
import os
import queue
import subprocess
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import ImageFile

from datapipe.core.cpu_count import count_usable_cores
from datapipe.core.errors import DataError
from datapipe.core.formatting import escape_control_characters
from datapipe.sources.images import pillow_decoder
from datapipe.sources.images.pillow_decoder import DecodeResult
from datapipe.sources.source import (
    PixelOrigin,
    ReadOptions,
    SizeMismatchError,
    SplitData,
    wrap_images,
)
from datapipe.sources.store.spool import SpooledArrayWriter

Decoder = Callable[[Sequence[Any], dict[str, Any]], list[DecodeResult]]

_CHUNK_BYTES, _MAX_CHUNK_IMAGES = 8 << 20, 128
_MIN_IMAGES_FOR_PROCESSES = 2000  # Threads decode fewer images before a process has started.


def _start_worker(stack: contextlib.ExitStack) -> Decoder:
    """Start a decoder process that ends with `stack`, since the GIL limits decoding small images.

    Unlike a `multiprocessing` worker, it does not run the user's script again.
    """
    process = subprocess.Popen(
        [sys.executable, "-P", pillow_decoder.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )

    @stack.callback
    def stop_process() -> None:
        with contextlib.suppress(OSError), process:
            process.kill()

    def decode_chunk(images: Sequence[Any], settings: dict[str, Any]) -> list[DecodeResult]:
        try:
            pillow_decoder.write_message(process.stdin, (images, settings))
            return list(pillow_decoder.read_message(process.stdout))
        except (OSError, EOFError, ValueError):
            status = process.wait()
            raise RuntimeError(f"an image decoder process exited with status {status}") from None

    return decode_chunk


def _decode_in_parallel(
    chunks: Iterable[Sequence[Any]],
    settings: dict[str, Any],
    first_decoder: Decoder,
    uses_processes: bool,
) -> Generator[DecodeResult, None, None]:
    core_count = count_usable_cores()  # All of them: the other ranks wait for this cache entry.
    decoders: queue.SimpleQueue[Decoder] = queue.SimpleQueue()

    def decode(chunk: Sequence[Any]) -> list[DecodeResult]:
        decoder = decoders.get()
        try:
            return decoder(chunk, settings)
        finally:
            decoders.put(decoder)

    with contextlib.ExitStack() as stack:
        pool = ThreadPoolExecutor(core_count, "datapipe-decode")
        stack.callback(pool.shutdown, cancel_futures=True)
        decoders.put(first_decoder)
        for _ in range(core_count - 1):
            decoders.put(_start_worker(stack) if uses_processes else first_decoder)
        pending: collections.deque[Future[list[DecodeResult]]] = collections.deque()
        for chunk in chunks:
            pending.append(pool.submit(decode, chunk))
            if len(pending) > 4 * core_count:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def decode_images(
    source_name: object,
    images: Iterable[Any],
    image_count: int,
    get_name: Callable[[int], str],
    options: ReadOptions,
    errors: Mapping[str, str],
) -> tuple[SplitData, list[int]]:
    """Decode image files, given as paths or as bytes.

    Args:
        source_name: For error messages.
        images: Paths, bytes, or None for a missing image.
        image_count: The length of `images`.
        get_name: Returns the name of the image with an index.
        options: The options of `load`.
        errors: The inputs that are already known to be unusable, with the cause.

    Returns:
        The images, and the index in `images` of each.
    """
    from tqdm.auto import tqdm

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module="PIL")  # A filter could make them errors.
        # With this global set, Pillow pads truncated files. A new process has the default.
        needs_process = ImageFile.LOAD_TRUNCATED_IMAGES
        decode = _start_worker(stack) if needs_process else pillow_decoder.decode_chunk
        remaining, first_results = iter(images), list[DecodeResult]()
        settings = {name: getattr(options, name) for name in pillow_decoder.SETTING_NAMES}
        height = width = byte_count = 1
        for image in remaining:  # The first valid image determines the expected size.
            first_results += decode([image], settings)
            if not isinstance(result := first_results[-1], str):
                height, width, byte_count = result[0], result[1], len(result[3])
                break
        settings["expected_size"] = None if options.size else (height, width)
        chunk_size = max(
            1, min(_CHUNK_BYTES // (3 * height * width), _MAX_CHUNK_IMAGES, image_count // 32)
        )
        chunks = iter(lambda: list(itertools.islice(remaining, chunk_size)), [])
        writer = stack.enter_context(
            SpooledArrayWriter(source_name, image_count * byte_count, rescales_bytes=True)
        )
        uses_processes = image_count >= _MIN_IMAGES_FOR_PROCESSES or (
            needs_process and image_count > 1
        )
        later_results = _decode_in_parallel(chunks, settings, decode, uses_processes)
        stack.callback(later_results.close)
        results = itertools.chain(first_results, later_results)
        progress = tqdm(results, "decoding", image_count, leave=False, disable=None, unit="image")
        indices, failures = _collect_results(source_name, progress, get_name, writer)
        errors = {**errors, **failures}
        check_errors(source_name, errors, options, bool(indices))
        column = wrap_images(writer.finish(), has_known_layout=True)
    return SplitData({"image": column}, errors, PixelOrigin.IMAGE_FILES), indices


def check_errors(
    source_name: object, errors: Mapping[str, str], options: ReadOptions, has_images: bool
) -> None:
    """Raise `DataError` with the cause for each unusable input, unless they may be skipped."""
    if errors and (options.on_error != "skip" or not has_images):
        details = "".join(
            f"\n  {escape_control_characters(f'{n}: {cause}')}" for n, cause in errors.items()
        )
        raise DataError(
            f"{len(errors):,} image(s) of {source_name} cannot be used; "
            f"on_error='skip' omits them:{details}"
        )


def _collect_results(
    source_name: object,
    results: Iterable[DecodeResult],
    get_name: Callable[[int], str],
    writer: SpooledArrayWriter,
) -> tuple[list[int], dict[str, str]]:
    """Append the decoded images. Return their indices, and the cause of each failure."""
    indices, failures = [], {}
    sizes: dict[tuple[int, int], int] = {}  # The index of the first image with each size.
    dtypes: dict[str, int] = {}
    for index, result in enumerate(results):
        if isinstance(result, str):
            failures[get_name(index)] = result
            continue
        height, width, channels, pixels, dtype = result
        sizes.setdefault((height, width), index)
        if len(sizes) > 1:
            if len(sizes) > 5 or index > max(sizes.values()) + _MAX_CHUNK_IMAGES:
                break
            continue
        if dtype not in dtypes:
            dtypes[dtype] = index
            if len({name in ("uint8", "uint16") for name in dtypes}) > 1:
                details = ", ".join(f"{name} ({get_name(i)})" for name, i in dtypes.items())
                raise DataError(
                    f"the images of {source_name} have no common scale: {details}. "
                    "Convert them to one dtype"
                )
        if dtype == "uint8":
            writer.append_bytes(pixels, (height, width, channels))
        else:
            writer.append(np.ndarray((1, height, width, channels), dtype, pixels))
        indices.append(index)
    if len(sizes) > 1:
        details = ", ".join(f"{h} x {w} ({get_name(index)})" for (h, w), index in sizes.items())
        raise SizeMismatchError(
            f"the images of {source_name} differ in size: {details}. Pass size=(height, width)"
        )
    return indices, failures
