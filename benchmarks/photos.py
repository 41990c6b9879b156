"""Photos at their own size: speed against other loaders, listing, and accuracy.

PHOTOS names a directory with a subdirectory of JPEGs for each ImageNet class, such as the 1,000
files of github.com/EliSchwartz/imagenet-sample-images, each in the directory of its WordNet ID.
DALI and FFCV are found as in the `external_loaders` suite. The accuracy check downloads ResNet-18
from Hugging Face.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import simplejpeg
from PIL import Image

import datapipe as dp
from benchmarks import harness
from benchmarks.external_loaders.worker_client import (
    ENVIRONMENTS_VARIABLE,
    WorkerClient,
    find_interpreter,
)
from benchmarks.internals import get_thread_limit
from benchmarks.photo_loaders import MEAN, OUTPUT_SIZE, PACKED_QUALITY, PACKED_SIZE, STD, Workload

LOADERS = {  # loader: (title, distribution name)
    "datapipe": ("datapipe", "llvmlite"),
    "torchvision": ("torchvision", "torchvision"),
    "dali": ("DALI", "nvidia-dali-cuda130"),
    "ffcv": ("FFCV", "ffcv"),
}
PEERS = {  # title: (loader, variant)
    "torchvision, decode_image": ("torchvision", "decode_image"),
    "torchvision, Pillow": ("torchvision", "Pillow"),
    "torchvision, Pillow draft": ("torchvision", "draft"),
    "DALI": ("dali", ""),
    "FFCV": ("ffcv", ""),
}
_DECODE_IMAGE, _PILLOW = "torchvision, decode_image", "torchvision, Pillow"
# For each form: its title, and the minimum speedup over the fastest of some peers.
TARGETS = {
    "per_batch": ("original JPEGs", {("DALI",): 2, (_DECODE_IMAGE,): 2.5, (_PILLOW,): None}),
    "tiled": ("packed, tiled", {("FFCV",): 2, (_DECODE_IMAGE, _PILLOW): 4.5}),
    "once": ("decoded once", {(_DECODE_IMAGE, _PILLOW): 8}),
}
LARGE_TARGETS = {
    "per_batch": (
        "12-megapixel JPEGs",
        {(_DECODE_IMAGE, _PILLOW): 3, ("torchvision, Pillow draft",): None, ("DALI",): None},
    )
}
_EPOCH_SIZE, _BATCH_SIZE, _TRIAL_COUNT = 1024, 32, 3
_LARGE_EPOCH_SIZE, _LARGE_BATCH_SIZE, _LARGE_FILE_COUNT = 64, 4, 8
_STEP_SECONDS_PER_IMAGE = 0.0005  # Of a consumer that holds the GIL.
_LISTED_CLASS_COUNT, _LISTED_CLASS_SIZE = 1000, 1281
_LINKS_PER_FILE = 20_000  # ext4 allows 65,000.
_MODEL = "timm/resnet18.a1_in1k"

_LOAD_SCRIPT = """
import sys, time, tracemalloc
import datapipe as dp
dp.load(sys.argv[1] + "-small")  # Imports are not timed, here or for ImageFolder.
if traces_memory := len(sys.argv) > 2:
    tracemalloc.start()
start_time = time.perf_counter()
dataset = dp.load(sys.argv[1], "train", transforms=[dp.RandomResizedCrop(224)])
seconds = time.perf_counter() - start_time
print(tracemalloc.get_traced_memory()[0] if traces_memory else seconds)
"""
_IMAGE_FOLDER_SCRIPT = """
import sys, time
from torchvision.datasets import ImageFolder
start_time = time.perf_counter()
ImageFolder(sys.argv[1])
print(time.perf_counter() - start_time)
"""


def link_photos(directory: Path, paths: list[Path], image_count: int) -> Path:
    for index, path in zip(range(image_count), itertools.cycle(paths)):
        (class_directory := directory / f"class{index % 8}").mkdir(parents=True, exist_ok=True)
        (class_directory / f"{index}.jpg").symlink_to(path.resolve())
    return directory


def write_large_photos(directory: Path, paths: list[Path]) -> list[Path]:
    """Write 4,000 x 3,000 mosaics of the photos, which compress to about a phone's 3 MB."""
    remaining, large_paths = itertools.cycle(paths), []
    for index in range(_LARGE_FILE_COUNT):
        mosaic = Image.new("RGB", (4000, 3000))
        for corner in itertools.product(range(0, 4000, 800), range(0, 3000, 600)):
            with Image.open(next(remaining)) as image:
                mosaic.paste(image.convert("RGB").resize((800, 600)), corner)
        mosaic.save(path := directory / f"large{index}.jpg", quality=92)
        large_paths.append(path)
    return large_paths


def start_workers(
    directory: Path, stack: contextlib.ExitStack, loaders=LOADERS
) -> dict[str, WorkerClient]:
    clients = {}
    for loader in loaders:
        title, package = LOADERS[loader]
        if not (interpreter := find_interpreter(package)):
            print(
                f"Skipping {title}: {package} is not installed here or in {ENVIRONMENTS_VARIABLE}"
            )
            continue
        arguments = interpreter, loader, package, directory, "benchmarks.photo_loaders"
        clients[loader] = client = WorkerClient(title, *arguments)
        stack.callback(client.close)
        version = client.read_response()
        if loader != "datapipe":
            print(title, version, flush=True)
    return clients


def prepare_epochs(clients, workload: Workload, targets) -> dict:
    """Return a function that times an epoch, for each form and for each peer of `targets`."""
    contenders = {form: ("datapipe", form) for form in targets}
    contenders |= {p: PEERS[p] for _, ratios in targets.values() for peers in ratios for p in peers}
    epochs, rows = {}, []
    for title, (loader, variant) in contenders.items():
        if client := clients.get(loader):
            request = "select_configuration", title, variant, dataclasses.asdict(workload)
            for name, seconds in client.call_method(*request).items():
                rows.append([title, name, f"{workload.image_count / seconds:,.0f}"])
            epochs[title] = functools.partial(client.call_method, "measure_epoch", title)
    harness.print_table("Tuning runs", ("loader", "configuration", "images/s"), rows)
    return epochs


def compare_epochs(title: str, epochs, workload: Workload, targets, step_seconds: float = 0):
    timings = harness.measure_interleaved(epochs, _TRIAL_COUNT, lambda time: time(step_seconds))
    table = harness.ComparisonTable(f"{title}: an epoch of {workload.image_count:,}")
    for form, (name, ratios) in targets.items():
        for peers, ratio in ratios.items():
            if baselines := {peer: timings[peer] for peer in peers if peer in timings}:
                peer_name = peers[0] if len(peers) == 1 else "torchvision"
                summary_name = f"{name}{', GIL held' * bool(step_seconds)}, against {peer_name}"
                target = None if step_seconds else ratio
                table.add_row(name, timings[form], baselines, target, summary_name)
    table.print_rows()
    rates = (f"{name} {1000 * workload.image_count / ms:,.0f}" for name, ms in timings.items())
    print(f"\nimages/s: {'; '.join(rates)}")
    return timings


def decode_on_all_cores(contents: list[bytes]) -> None:
    """Decode whole files from memory into one cached buffer, and do nothing else."""
    remaining = iter(contents)

    def decode_remaining():
        buffer = np.empty(1 << 28, np.uint8)
        for content in remaining:
            simplejpeg.decode_jpeg(content, buffer=buffer, strict=False)

    threads = [threading.Thread(target=decode_remaining) for _ in range(get_thread_limit())]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def compare_speed(paths: list[Path], directory: Path) -> None:
    core_count = get_thread_limit()
    with contextlib.ExitStack() as stack:
        clients = start_workers(directory, stack)
        root = link_photos(directory / "photos", paths, _EPOCH_SIZE)
        workload = Workload(str(root), str(directory), _EPOCH_SIZE, _BATCH_SIZE, core_count)
        epochs = prepare_epochs(clients, workload, TARGETS)
        decode = functools.partial(decode_on_all_cores, [p.read_bytes() for p in root.glob("*/*")])
        limit = {"simplejpeg alone": lambda _: harness.measure_wall_seconds(decode)}
        timings = compare_epochs("Photos", epochs | limit, workload, TARGETS)
        share = timings["simplejpeg alone"] / timings["per_batch"]
        harness.record_result("original JPEGs, share of the decoder's own rate", share, "{:.0%}")
        print(f"Original JPEGs reach {share:.0%} of the rate of decoding whole files alone")

        epochs.pop(_PILLOW)
        title = f"A consumer that holds the GIL for {1000 * _STEP_SECONDS_PER_IMAGE:g} ms per image"
        compare_epochs(title, epochs, workload, TARGETS, _STEP_SECONDS_PER_IMAGE)


def compare_large_photos(paths: list[Path], directory: Path) -> None:
    with contextlib.ExitStack() as stack:
        clients = start_workers(directory, stack, ["datapipe", "torchvision", "dali"])
        large_paths = write_large_photos(directory, paths)
        root = link_photos(directory / "large", large_paths, _LARGE_EPOCH_SIZE)
        sizes = _LARGE_EPOCH_SIZE, _LARGE_BATCH_SIZE
        workload = Workload(str(root), str(directory), *sizes, get_thread_limit())
        epochs = prepare_epochs(clients, workload, LARGE_TARGETS)
        compare_epochs("12-megapixel photos", epochs, workload, LARGE_TARGETS)


def compare_listing(paths: list[Path], directory: Path) -> None:
    root, file_indices = directory / "imagenet", itertools.count()
    for class_index in range(_LISTED_CLASS_COUNT):
        (class_directory := root / "train" / f"n{class_index:08}").mkdir(parents=True)
        for index in itertools.islice(file_indices, _LISTED_CLASS_SIZE):
            if index % _LINKS_PER_FILE == 0:
                target = directory / f"{index}.jpg"
                target.write_bytes(paths[index // _LINKS_PER_FILE % len(paths)].read_bytes())
            os.link(target, f"{class_directory}/n{class_index:08}_{index}.JPEG")
    link_photos(directory / "imagenet-small", paths, 16)
    time.sleep(2)  # A listing is cached only once its directories' timestamps are in the past.

    def run_script(script, path, *arguments, **options):
        return float(harness.run_python(script, path, *arguments, **options).output)

    load = functools.partial(run_script, _LOAD_SCRIPT, root)
    load_again = functools.partial(load, cache_directory=str(directory / "warm"))
    implementations = {
        "datapipe": load,
        "later": load_again,
        "ImageFolder": functools.partial(run_script, _IMAGE_FOLDER_SCRIPT, root / "train"),
    }
    timings = harness.measure_interleaved(implementations, _TRIAL_COUNT, lambda run: run())
    name = f"{_LISTED_CLASS_COUNT * _LISTED_CLASS_SIZE:,} files"
    later_seconds, megabytes = timings.pop("later") / 1000, load_again("trace") / 1e6
    table = harness.ComparisonTable("Listing")
    table.compare_timings(f"{name}, first load", timings, 2)
    table.print_rows()
    for title, value, unit, limit in [
        ("later load", later_seconds, "{:.2f} s", 2),
        ("index", megabytes, "{:.0f} MB", 300),
    ]:
        target = f"under {limit} {unit.split()[-1]}"
        status = harness.record_result(f"{name}, {title}", value, unit, target, value < limit)
        print(f"{title}: {unit.format(value)}; {status}")


def compare_accuracy(paths: list[Path], directory: Path) -> None:
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torchvision import datasets, models
    from torchvision.transforms import v2

    model = models.resnet18().eval().to(memory_format=torch.channels_last)
    model.load_state_dict(load_file(hf_hub_download(_MODEL, "model.safetensors")))

    @torch.inference_mode()
    def predict_classes(batches):
        return np.concatenate([model(x).argmax(1).numpy() for x, _ in batches])

    root, packed_path = paths[0].parent.parent, directory / "tiled.arrow"
    steps = v2.Resize(256), v2.CenterCrop(OUTPUT_SIZE), v2.ToImage()
    steps += v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN.tolist(), STD.tolist())
    reference = datasets.ImageFolder(root, v2.Compose(steps))
    expected = predict_classes(torch.utils.data.DataLoader(reference, 50))
    rows = [["torchvision", f"{np.mean(expected == reference.targets):.1%}", "", ""]]
    dp.load(root).save(packed_path, max_size=PACKED_SIZE, quality=PACKED_QUALITY)
    transforms = [dp.Resize(256), dp.CenterCrop(OUTPUT_SIZE), dp.Normalize(MEAN, STD)]
    options = {"layout": "NCHW", "framework": "torch", "transforms": transforms}
    for form, (title, _) in TARGETS.items():
        is_lossless = form != "tiled"
        path, decode = (root, form) if is_lossless else (packed_path, "per_batch")
        predicted = predict_classes(
            dp.load(path, decode=decode, **options).batches(50, shuffle=False)
        )
        agreement = np.mean(predicted == expected)
        target = ("99%", agreement >= 0.99) if is_lossless else ()
        status = harness.record_result(f"{title}, agreement", agreement, "{:.1%}", *target)
        accuracy = np.mean(predicted == reference.targets)
        rows.append([title, f"{accuracy:.1%}", f"{agreement:.1%}", status])
    title = f"{_MODEL} on {len(expected):,} photos"
    harness.print_table(title, ("form", "top-1", "agreement with torchvision", "target"), rows)


PARTS = {
    "speed": compare_speed,
    "large": compare_large_photos,
    "listing": compare_listing,
    "accuracy": compare_accuracy,
}


def run_suite(part_names=tuple(PARTS)) -> None:
    root = Path(os.environ.get("PHOTOS", ""))
    if "PHOTOS" not in os.environ or not (paths := sorted(root.glob("*/*.[jJ][pP]*[gG]"))):
        print("Skipping the photos: set PHOTOS to a directory with a subdirectory for each class")
        return
    for name in part_names:
        with tempfile.TemporaryDirectory() as directory:
            os.environ["DATAPIPE_CACHE"] = f"{directory}/cache"
            PARTS[name](paths, Path(directory))


if __name__ == "__main__":
    run_suite(harness.parse_names("benchmarks.photos", __doc__, PARTS))
    print(f"\n{harness.format_summary(harness.results)}")
    sys.exit(harness.get_exit_status(harness.results))
