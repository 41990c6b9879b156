import gzip

import numpy as np
import pytest

import datapipe as dp
from datapipe.sources.tables import csv_files
from tests.helpers import assert_arrays_equal, make_random_array
from tests.sources.files import IMAGES, LABELS, assert_holds, write

PIXEL_NAMES = [f"pixel{index}" for index in range(25)]


def format_table(format_row, header=None, separator=",", end="\n", images=IMAGES):
    rows = [
        format_row(n, label, list(image.ravel()))
        for n, (label, image) in enumerate(zip(LABELS, images, strict=True))
    ]
    return end.join(
        separator.join(map(str, cells)) for cells in ([header] if header else []) + rows
    )


def prepend_label(index, label, pixels):
    return [label, *pixels]


def append_label(index, label, pixels):
    return [*pixels, label]


def prepend_index(index, label, pixels):
    return [index, label, *pixels]


def create_list_formatter(pattern, separator):
    return lambda index, label, pixels: [label, pattern.format(separator.join(map(str, pixels)))]


VALID_CSV = format_table(prepend_label, ["label", *PIXEL_NAMES])
CSV_VARIANTS = {
    "default": VALID_CSV,
    "no header": format_table(prepend_label),
    "label last": format_table(append_label),
    "named last": format_table(append_label, [*PIXEL_NAMES, " Class "], end="\r\n"),
    "another name": format_table(append_label, [*PIXEL_NAMES, "animal"]),
    "tabs": format_table(prepend_label, separator="\t"),
    "semicolons": format_table(prepend_label, ["y", *PIXEL_NAMES], ";"),
    "spaces": format_table(prepend_label, separator=" "),
    "padded": format_table(prepend_label, separator=", "),
    "carriage returns": format_table(prepend_label, end="\r"),
    "index": format_table(prepend_index, ["", "label", *PIXEL_NAMES]),
    "index without header": format_table(prepend_index),
    "numbered header": format_table(prepend_index, ["", *range(26)]),
    "sorted as text": format_table(
        lambda n, y, x: [y, *(x[PIXEL_NAMES.index(p)] for p in sorted(PIXEL_NAMES))],
        ["y", *sorted(PIXEL_NAMES)],
    ),
    "floats": format_table(lambda n, y, x: [f"{value:.3e}" for value in (y, *x)]),
    "decimal commas": format_table(
        lambda n, y, x: [f"{value},0" for value in (y, *x)], separator=";"
    ),
    "all quoted": format_table(lambda n, y, x: [f'"{value}"' for value in (y, *x)]),
    "one column": format_table(create_list_formatter("{}", " "), ["emotion", "pixels"]),
    "one quoted column": format_table(create_list_formatter('"[{}]"', ", ")),
    "title and blanks": "\ufeffDigits, 2020\n\n"
    + VALID_CSV.replace("\n1,", "\n" + "," * 25 + "\n \n1,")
    + "\n\n",
    "quoted line breaks": format_table(
        lambda n, y, x: [y, '"a\n""b"",c"', *x], ["label", "note", *PIXEL_NAMES]
    ),
    "trailing separators": format_table(prepend_label, ["label", *PIXEL_NAMES], end=",\n") + ",",
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("chunk_bytes", [37, 500])
def test_csv_variants_load_identically(variant, compress, chunk_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(csv_files, "_CHUNK_BYTES", chunk_bytes)
    assert_holds(dp.load(write(tmp_path / "set.csv", compress(CSV_VARIANTS[variant].encode()))))


def test_unlabeled_and_rgb_tables_load(tmp_path):
    assert_holds(
        dp.load(write(tmp_path / "a.csv", format_table(lambda n, y, x: x, PIXEL_NAMES))),
        labels=None,
    )
    color = make_random_array((12, 3, 3, 3))
    data = dp.load(
        write(tmp_path / "b.csv", format_table(lambda n, y, x: [*x, "abc"[y]], images=color))
    )
    assert_holds(data, color)
    assert data.class_names == ("a", "b", "c")


def test_fraction_in_last_chunk_makes_all_splits_float(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_files, "_CHUNK_BYTES", 500)
    write(tmp_path / "train.csv", VALID_CSV + ".5")
    write(tmp_path / "test.csv", VALID_CSV)
    assert_holds(dp.load(tmp_path, "test"), IMAGES.astype(np.float32))
    assert dp.load(tmp_path).raw_images[-1, -1, -1] == IMAGES[-1, -1, -1] + 0.5


@pytest.mark.parametrize("word", ["NaN", "NA", "null"])
def test_row_of_missing_values_is_rejected(word, tmp_path):
    rows = format_table(lambda n, y, x: [word] * len(x) if n == 10 else x, PIXEL_NAMES)
    with pytest.raises(dp.DataError, match=f"line 12 .*'{word}'"):
        dp.load(write(tmp_path / "set.csv", rows))


def test_usage_column_assigns_splits(tmp_path):
    rows = format_table(
        lambda n, y, x: [y, *x, "Training" if n < 9 else "PublicTest"], ["y", *PIXEL_NAMES, "Usage"]
    )
    train, validation, test = dp.load_splits(write(tmp_path / "fer.csv", rows))
    assert_holds(validation, IMAGES[9:], LABELS[9:])
    assert (len(train), test) == (9, None)


def test_label_file_must_match_row_count(tmp_path):
    write(tmp_path / "train_images.csv", format_table(lambda n, y, x: x))
    write(tmp_path / "train_labels.csv", format_table(lambda n, y, x: [y], ["label"]))
    assert_holds(dp.load(tmp_path))
    write(tmp_path / "train_labels.csv", "1\n2\n")
    with pytest.raises(dp.DataError, match="each of the 12 images"):
        dp.load(tmp_path)


def test_options_resolve_ambiguous_columns(tmp_path):
    flat = make_random_array((12, 6)) % 3
    path = write(tmp_path / "a.csv", format_table(prepend_label, images=flat))
    with pytest.raises(dp.DataError, match="no square image"):
        dp.load(path)
    with pytest.raises(dp.DataError, match="do not show which is the label"):
        dp.load(path, image_shape=(2, 3))
    assert_holds(dp.load(path, image_shape=(2, 3), label_column=0), flat.reshape(12, 2, 3, 1))
    path = write(
        tmp_path / "b.csv",
        format_table(lambda n, y, x: [y, y + 1, *x], ["age", "grade", *PIXEL_NAMES]),
    )
    with pytest.raises(dp.DataError, match="label_column= one of 'age', 'grade'"):
        dp.load(path)
    assert_holds(dp.load(path, label_column="Grade"), labels=LABELS + 1)


def test_planar_rgb_requires_image_shape(tmp_path):
    planes = (
        (make_random_array((12, 3, 12, 1)) // 20).cumsum(axis=2).repeat(12, axis=3).astype(np.uint8)
    )
    path = write(
        tmp_path / "a.csv",
        format_table(append_label, [*(f"p{n}" for n in range(432)), "y"], images=planes),
    )
    with pytest.raises(dp.DataError, match=r"image_shape=\(3, 12, 12\)"):
        dp.load(path)
    assert_arrays_equal(
        dp.load(path, image_shape=(3, 12, 12)).raw_images, planes.transpose(0, 2, 3, 1)
    )


def modify_line(line, modify):
    lines = VALID_CSV.split("\n")
    lines[line - 1] = ",".join(modify(lines[line - 1].split(",")))
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (modify_line(2, lambda cells: cells[:5]), "line 2 .* 5 cells"),
        (modify_line(6, lambda cells: [*cells, "1"]), "line 6 .* 27 cells"),
        (modify_line(4, lambda cells: [*cells[:3], "", *cells[4:]]), "line 4 .*'pixel2'.* empty"),
        (modify_line(13, lambda cells: [*cells[:-1], "x"]), "line 13 .*'x' is not a number"),
        (modify_line(3, lambda cells: [*cells[:-1], "NaN"]), "line 3 .*'NaN'"),
        (modify_line(3, lambda cells: [*cells[:-1], "NA"]), "line 3 .*'NA'"),
        (modify_line(3, lambda cells: ["", *cells[1:]]), "label in row 2 .* missing"),
        (modify_line(3, lambda cells: [cells[0]] + [""] * 25), "line 3 .* empty"),
        (CSV_VARIANTS["one column"] + " 7", "row 12 .* 26 values"),
        (modify_line(3, lambda cells: ["one", *cells[1:]]), "row 2 .*'one'.* others are numbers"),
        (modify_line(3, lambda cells: [*cells[:-1], "inf"]), "line 3 .* 'inf' is not a number"),
        (format_table(lambda n, y, x: ["Cat" if n == 3 else "cat", *x]), "row 4 .*'Cat'.*'cat'"),
        (format_table(lambda n, y, x: ["Total" if n == 11 else "cat", *x]), "row 12 .* summary"),
        ("ImageId,Label\n1,0\n2,0\n", "no pixels"),
        ("", "no rows"),
        ("version https://git-lfs.example/spec\n", "Git LFS"),
        (bytes(range(256)) * 4, "binary file"),
        ('label,a\n1,"open\n', "line 2 .* opens a quote"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_invalid_file_error_names_row(content, message, tmp_path):
    with pytest.raises(dp.DataError, match=message):
        dp.load(write(tmp_path / "bad.csv", content))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
def test_non_ascii_label_after_ascii_rows_is_decoded(encoding, tmp_path, monkeypatch):
    monkeypatch.setattr("datapipe.sources.tables.text._ENCODING_SAMPLE_BYTES", 600)
    content = format_table(
        lambda n, y, x: ["café" if n == 11 else "tea", *x], ["label", *PIXEL_NAMES]
    )
    data = dp.load(write(tmp_path / "set.csv", content.encode(encoding)))
    assert_holds(data, labels=[1] * 11 + [0])
    assert data.class_names == ("café", "tea")
