"""Write gallery.md and its pictures: `python docs/generate_gallery.py [OUTPUT_DIRECTORY]`."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import datapipe as dp

SIZE, SAMPLE_COUNT = 96, 8
TRANSFORMS = {
    "Geometry": [
        dp.RandomCrop(SIZE, padding=16, padding_mode="symmetric"),
        dp.RandomFlip(),
        dp.RandomResizedCrop(SIZE),
        dp.RandomAffine(20, (0.1, 0.1), (0.7, 1.2), 10),
        dp.RandomRotation(45),
        dp.RandomRotate90(),
        dp.RandomPerspective(p=1),
        dp.ElasticTransform(150),
    ],
    "Color": [
        dp.ColorJitter(0.5, 0.5, 0.5, 0.2),
        dp.RandomGrayscale(0.5),
        dp.RandomInvert(),
        dp.RandomPosterize(2),
        dp.RandomSolarize(0.5),
        dp.RandomAutocontrast(),
        dp.RandomEqualize(),
        dp.RandomAdjustSharpness(8),
        dp.RandomChannelPermutation(),
    ],
    "Blur, noise and occlusion": [
        dp.GaussianBlur(15, (0.1, 4)),
        dp.GaussianNoise(),
        dp.RandomErasing(1, value="random"),
        dp.Cutout(32),
    ],
    "Policies": [dp.RandAugment(), dp.TrivialAugmentWide(), dp.AutoAugment()],
    "Mixing": [dp.MixUp(), dp.CutMix()],
}


def draw_scene():
    """Return a house at dusk, whose colors do not span the whole range."""
    sky = np.linspace([60, 90, 170], [215, 170, 130], 4 * SIZE)[:, None].repeat(4 * SIZE, axis=1)
    scene = Image.fromarray(sky.astype(np.uint8))
    draw = ImageDraw.Draw(scene)
    draw.ellipse((270, 40, 350, 120), (220, 200, 90))
    draw.ellipse((-200, 270, 600, 600), (70, 140, 80))
    draw.rectangle((70, 180, 230, 320), (200, 190, 170))
    draw.polygon([(50, 180), (150, 90), (250, 180)], (170, 60, 60))
    draw.rectangle((90, 240, 135, 320), (90, 60, 60))
    draw.rectangle((160, 210, 210, 260), (80, 130, 190))
    return np.asarray(scene.reduce(4))


def main():
    directory = Path(sys.argv[1] if sys.argv[1:] else Path(__file__).parent)
    (directory / "images" / "gallery").mkdir(parents=True, exist_ok=True)
    scene = draw_scene()
    lines = [
        "# Gallery\n",
        "Each row shows the original, and then eight samples of a [transform](transforms.md).",
        "`python docs/generate_gallery.py` writes this page.",
    ]
    for title, transforms in TRANSFORMS.items():
        lines.append(f"\n## {title}")
        images = [scene, scene[::-1, :, ::-1] if title == "Mixing" else scene] * (SAMPLE_COUNT // 2)
        for transform in transforms:
            data = dp.DataSet(
                np.stack(images), [0, 1] * (SAMPLE_COUNT // 2), transforms=[transform], seed=0
            )
            samples = np.rint(255 * data.next_batch(SAMPLE_COUNT, shuffle=False)[0].clip(0, 1))
            tiles = np.pad(
                [scene, *samples.astype(np.uint8)],
                [(0, 0), (0, 0), (0, 4), (0, 0)],
                constant_values=255,
            )
            name = type(transform).__name__
            Image.fromarray(np.hstack(tiles)).save(
                directory / "images" / "gallery" / f"{name}.jpg", quality=85
            )
            lines.append(f"\n`{transform!r}`\n\n![{name}](images/gallery/{name}.jpg)")
    (directory / "gallery.md").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
