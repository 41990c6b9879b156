"""The recipes of the `recipes` and `transforms` suites, and the worker process of their peers.

datapipe runs torchvision's own recipe, translated. Albumentations has no policies, so it selects
among its equivalent operations.
"""

import json
import multiprocessing
import os
import random
import sys
import time

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BATCH_SIZE, CLASS_COUNT = 64, 10
RECIPE_NAMES = "TrivialAugment, erasing", "RandAugment, mixing", "SimCLR", "DINO"
_TRIAL_SECONDS = 0.25
_workload = None


def make_images(size):
    """Return about 50 MB of smooth random images."""
    count = min(50_000_000 // (3 * size * size) // BATCH_SIZE * BATCH_SIZE, 8192)
    coarse = torch.rand(count, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    images = torch.nn.functional.interpolate(coarse, size, mode="bilinear") * 240
    return (images + 15 * torch.rand(3, size, size)).byte().permute(0, 2, 3, 1).contiguous().numpy()


def _get_kernel_size(size):
    return size // 20 * 2 + 1


def _build_views(name, size, create_view):
    """Return a list of transforms for each view of a self-supervised recipe."""
    if name == "SimCLR":
        return [create_view(size, (0.08, 1), (0.8, 0.8, 0.8, 0.2), 0.5, 0)] * 2
    jitter, local_size = (0.4, 0.4, 0.2, 0.1), size * 3 // 7
    return [
        create_view(size, (0.4, 1), jitter, 1, 0),
        create_view(size, (0.4, 1), jitter, 0.1, 0.2),
        *[create_view(local_size, (0.05, 0.4), jitter, 0.5, 0)] * 8,
    ]


def build_torchvision_views(name, size):
    def create_view(size, scale, jitter, blur_probability, solarize_probability):
        return [
            v2.RandomResizedCrop(size, scale),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(*jitter)], 0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(_get_kernel_size(size))], blur_probability),
            *[v2.RandomSolarize(128, solarize_probability)] * (solarize_probability > 0),
        ]

    if name in ("SimCLR", "DINO"):
        return _build_views(name, size, create_view)
    crop = [v2.RandomResizedCrop(size), v2.RandomHorizontalFlip()]
    if name == "TrivialAugment, erasing":
        return [[*crop, v2.TrivialAugmentWide(), v2.RandomErasing(0.25)]]
    if name == "RandAugment, mixing":
        return [[*crop, v2.RandAugment()]]
    transform = build_torchvision_transforms(size)[name]
    return [[transform]] if transform else None


def build_torchvision_transforms(size):
    return {
        "ColorJitter": v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
        "Grayscale": v2.Grayscale(3),
        "RandomGrayscale": v2.RandomGrayscale(0.5),
        "RandomInvert": v2.RandomInvert(),
        "RandomPosterize": v2.RandomPosterize(4),
        "RandomSolarize": v2.RandomSolarize(128),
        "RandomAutocontrast": v2.RandomAutocontrast(),
        "RandomEqualize": v2.RandomEqualize(),
        "RandomAdjustSharpness": v2.RandomAdjustSharpness(2),
        "RandomChannelPermutation": v2.RandomChannelPermutation(),
        "GaussianBlur": v2.GaussianBlur(_get_kernel_size(size)),
        "GaussianNoise": v2.GaussianNoise(),
        "RandomErasing": v2.RandomErasing(),
        "RandomRotation": v2.RandomRotation(30),
        "RandomPerspective": v2.RandomPerspective(),
        "ElasticTransform": v2.ElasticTransform(),
        "RandomRotate90": None,
        "bicubic RandomResizedCrop": v2.RandomResizedCrop(size, interpolation=3),
        "AutoAugment": v2.AutoAugment(),
    }


def build_albumentations_views(name, size):
    import albumentations as a

    is_successor = not a.__version__.startswith("2.0.")

    def create_jitter(brightness=0, contrast=0, saturation=0, hue=0, p=1):
        ranges = [(max(0, 1 - v), 1 + v) for v in (brightness, contrast, saturation)]
        return a.ColorJitter(*ranges, (-hue, hue), p=p)

    def create_blur(size, p):
        return a.GaussianBlur((max(3, _get_kernel_size(size)),) * 2, (0.1, 2.0), p=p)

    def create_view(size, scale, jitter, blur_probability, solarize_probability):
        return [
            a.RandomResizedCrop((size, size), scale),
            a.HorizontalFlip(),
            create_jitter(*jitter, p=0.8),
            a.ToGray(p=0.2),
            create_blur(size, blur_probability),
            *[a.Solarize(p=solarize_probability)] * (solarize_probability > 0),
        ]

    def create_operation():
        nearest, shift = {"interpolation": 0, "p": 1}, (-0.15, 0.15)
        return a.OneOf(
            [
                a.NoOp(p=1),
                *(
                    a.Affine(shear={"x": x, "y": y}, **nearest)
                    for x, y in [((-16, 16), (0, 0)), ((0, 0), (-16, 16))]
                ),
                *(
                    a.Affine(translate_percent={"x": x, "y": y}, **nearest)
                    for x, y in [(shift, (0, 0)), ((0, 0), shift)]
                ),
                a.Rotate((-30, 30), **nearest),
                a.RandomBrightnessContrast((-0.3, 0.3), (0, 0), p=1),
                a.RandomBrightnessContrast((0, 0), (-0.3, 0.3), p=1),
                create_jitter(saturation=0.3),
                *(t(p=1) for t in (a.Sharpen, a.Posterize, a.Solarize, a.AutoContrast, a.Equalize)),
            ],
            p=1,
        )

    if name in ("SimCLR", "DINO"):
        return _build_views(name, size, create_view)
    crop = [a.RandomResizedCrop((size, size)), a.HorizontalFlip()]
    # The successor's elastic field is a coarse grid, and has other arguments.
    elastic_arguments = {} if is_successor else {"alpha": 50, "sigma": 5}
    recipes = {
        "TrivialAugment, erasing": [*crop, create_operation(), a.Erasing(p=0.25)],
        "RandAugment, mixing": [*crop, create_operation(), create_operation()],
        "ColorJitter": [create_jitter(0.4, 0.4, 0.4, 0.1)],
        "Grayscale": [a.ToGray(p=1)],
        "RandomGrayscale": [a.ToGray()],
        "RandomInvert": [a.InvertImg()],
        "RandomPosterize": [a.Posterize()],
        "RandomSolarize": [a.Solarize()],
        "RandomAutocontrast": [a.AutoContrast()],
        "RandomEqualize": [a.Equalize()],
        "RandomAdjustSharpness": [a.Sharpen()],
        "RandomChannelPermutation": [a.ChannelShuffle(p=1)],
        "GaussianBlur": [create_blur(size, 1)],
        "GaussianNoise": [a.GaussNoise((0.1, 0.1), per_channel=True, p=1)],
        "RandomErasing": [a.Erasing()],
        "RandomRotation": [a.Rotate((-30, 30), interpolation=0, p=1)],
        "RandomPerspective": [a.Perspective()],
        "ElasticTransform": [a.ElasticTransform(**elastic_arguments, p=1)],
        "RandomRotate90": [a.RandomRotate90(p=1)],
        "bicubic RandomResizedCrop": [a.RandomResizedCrop((size, size), interpolation=2)],
    }
    return [recipes[name]] if name in recipes else None


def build_mixing(name):
    choices = [v2.MixUp(num_classes=CLASS_COUNT), v2.CutMix(num_classes=CLASS_COUNT)]
    return [v2.RandomChoice(choices)] if "mixing" in name else []


class _Form:
    """A peer's transforms in a loop on every core, which is faster than any `DataLoader` of them.

    Each view is converted to float32 while it is in the cache. Nothing is collated, mixed or
    transferred between processes.
    """

    def __init__(self, images, functions):
        global _workload
        _workload = images, functions  # The forked processes inherit it.
        self._pool = multiprocessing.get_context("fork").Pool(os.cpu_count())
        self.measure_sample_seconds(0)

    def measure_sample_seconds(self, duration=_TRIAL_SECONDS):
        return 1 / sum(self._pool.map(_measure_rate, [duration] * os.cpu_count(), chunksize=1))

    def close(self):
        self._pool.terminate()


def _measure_rate(duration):
    torch.set_num_threads(1)
    (images, functions), sample_count = _workload, 0
    rng, start_time = random.Random(), time.perf_counter()
    while (seconds := time.perf_counter() - start_time) < duration or not sample_count:
        image = images[rng.randrange(len(images))]
        for function in functions:
            function(image)
        sample_count += 1
    return sample_count / seconds


def _iterate_forms(library, name, size):
    """Yield a title, the images, and a function for each view."""
    images, is_normalized = make_images(size), name in RECIPE_NAMES
    if library == "torchvision" and (views := build_torchvision_views(name, size)):
        ending = [v2.ToDtype(torch.float32, scale=True)]
        ending += [v2.Normalize(MEAN, STD, inplace=True)] * is_normalized
        tensors = torch.from_numpy(images).permute(0, 3, 1, 2)
        for title, inputs in ("channels last", tensors), ("channels first", tensors.contiguous()):
            yield title, inputs, [v2.Compose([*view, *ending]) for view in views]
        kinds = v2.RandomErasing, v2.GaussianNoise  # These do not take Pillow images.
        functions = [
            v2.Compose(
                [
                    *(t for t in view if not isinstance(t, kinds)),
                    v2.PILToTensor(),
                    *(t for t in view if isinstance(t, kinds)),
                    *ending,
                ]
            )
            for view in views
        ]
        yield "Pillow", list(map(Image.fromarray, images)), functions
    elif library != "torchvision" and (views := build_albumentations_views(name, size)):
        import albumentations as a
        import cv2

        cv2.setNumThreads(0)

        def wrap_view(view):
            if is_normalized:
                recipe = a.Compose([*view, a.Normalize(MEAN, STD)])
                return lambda image: recipe(image=image)
            [transform] = view  # Without the overhead of `Compose`.
            return lambda image: np.multiply(transform(image=image)["image"], np.float32(1 / 255))

        yield "channels last", images, list(map(wrap_view, views))


def _select_fastest_form(library, name, size):
    best_seconds, best_title, best_form = np.inf, None, None
    for title, images, functions in _iterate_forms(library, name, size):
        form = _Form(images, functions)
        if (seconds := form.measure_sample_seconds(_TRIAL_SECONDS / 2)) < best_seconds:
            best_seconds, best_title, (best_form, form) = seconds, title, (form, best_form)
        if form:
            form.close()
    return best_title, best_form


def main():
    os.environ.update(
        dict.fromkeys(
            ["NO_ALBUMENTATIONS_UPDATE", "ALBUMENTATIONS_NO_TELEMETRY", "ALBUMENTATIONS_OFFLINE"],
            "1",
        )
    )
    torch.set_num_threads(1)  # A fork must not inherit a thread pool.
    library, form = sys.argv[1], None
    for command, *arguments in map(json.loads, sys.stdin):
        if command == "prepare":
            if form:
                form.close()
            response, form = _select_fastest_form(library, *arguments)
        else:
            response = form.measure_sample_seconds()
        print(json.dumps(response), flush=True)


if __name__ == "__main__":
    main()
