"""Helpers that write small sources and check loaded data sets."""

import io

import numpy as np
import pyarrow as pa
from PIL import Image

from tests.helpers import assert_arrays_equal, make_random_array

IMAGES, LABELS = make_random_array((12, 5, 5, 1)), np.arange(12) % 3


def png(pixels):
    content = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(content, "PNG")
    return content.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_images(directory, names, images=IMAGES):
    for name, pixels in zip(names, images, strict=False):
        write(directory / name, png(pixels))
    return directory


def hugging_face_table(images=IMAGES, labels=LABELS):
    features = '{"info": {"features": {"kind": {"names": ["a", "b", "c"], "_type": "ClassLabel"}}}}'
    cells = [{"bytes": png(image), "path": None} for image in images]
    cell_type = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    columns = {
        "image": pa.array(cells, cell_type),
        "kind": labels,
        "writer": np.arange(len(images)),
    }
    return pa.table(columns, metadata={"huggingface": features})


def assert_holds(data, images=IMAGES, labels=LABELS):
    assert_arrays_equal(data.raw_images, images)
    assert (data.labels is None) if labels is None else data.labels.tolist() == list(labels)


def write_source(root, image_stems, files):
    """Write a PNG file for each of the space-separated stems, and other files by their content."""
    for name, content in files.items():
        write(root / name, content)
    stems = image_stems.split()
    return write_images(
        root, [f"{stem}.png" for stem in stems], make_random_array((len(stems), 5, 5, 1))
    )


def format_labels(data):
    """Return the class names of the samples, "none" without labels, or None without a split."""
    if data is None or data.labels is None:
        return data and "none"
    return " ".join(str(data.class_names[n] if data.class_names else n) for n in data.labels)


def format_csv(header, rows):
    return "\n".join(",".join(map(str, row)) for row in [header] * bool(header) + list(rows))


def format_pixel_csv(pixels, **columns):
    """Return a table with the given columns, followed by one for each pixel."""
    pixels = pixels.reshape(len(pixels), -1)
    header = [*columns, *(f"pixel{index}" for index in range(pixels.shape[1]))]
    return format_csv(header, zip(*columns.values(), *pixels.T, strict=True))
