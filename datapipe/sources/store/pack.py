"""The packed format: an Arrow IPC file with one uncompressed record batch, which is mapped.

The schema's metadata has JSON under "datapipe". In version 2, that is `version`,
`has_dict_batches`, and `fields`, a list with an entry for each field:

    name, is_optional  An optional field is in a batch only if `fields=` names it.
    kind, dtype, ...   The attributes of `Field`. A null in `shape` is an axis that varies.
    column             The index of the Arrow column with the values.
    codec              Only for an encoded field: its `name` and `options`.
    auxiliary          For each role, an entry of this form. Its column is called "<name>:<role>".

A dense field is a primitive or fixed-shape tensor column. A ragged one is a large list of those,
with its varying axes flattened; if there are two, the auxiliary column "sizes" has their lengths.
Text is large strings, or large binary if it has surrogates. An encoded field is large binary.
Its codec is "image file" or "tiled JPEG", which `photos.tiles` describes.
bfloat16 is stored as uint16, bool with axes as uint8, and a complex number as two floats.

Version 1 has the dense columns `image` and, optionally, `label`. Its JSON is `version`,
`class_names`, `num_classes`, `skipped`, `bfloat16` (a list of columns) and `channels_last`.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from datapipe.core.columns import Column, SampleTable
from datapipe.core.schema import FieldKind
from datapipe.core.validation import get_bfloat16
from datapipe.sources.files import wrap_read_errors
from datapipe.sources.store.arrow_arrays import (
    READ_ERRORS,
    PackedArray,
    read_arrays,
    write_arrays,
)
from datapipe.sources.store.column_codec import ColumnEncoder, Entry, decode_column, decode_lazily


def write_table(path: Path, table: SampleTable) -> None:
    encoder = ColumnEncoder(path, table.row_indices)
    entries = encode_fields(encoder, table)
    metadata = {"has_dict_batches": table.has_dict_batches, "fields": entries}
    write_arrays(path, encoder.arrays, metadata)


def encode_fields(encoder: ColumnEncoder, table: SampleTable) -> list[Entry]:
    """Add the default columns, and each optional one that can be converted."""
    return [
        {**encoder.add_column(name, column), "is_optional": name not in table.columns}
        for name, column in table.load_columns().items()
    ]


def decode_fields(
    path: Path, arrays: Sequence[PackedArray], entries: Sequence[Entry]
) -> SampleTable:
    default = [entry for entry in entries if not entry["is_optional"]]
    optional = [entry for entry in entries if entry["is_optional"]]
    return SampleTable(
        {str(entry["name"]): decode_column(path, arrays, entry) for entry in default},
        optional_columns={str(e["name"]): decode_lazily(path, arrays, e) for e in optional},
    )


def read_packed_split(path: Path) -> SampleTable:
    """Return the mapped columns of a file of any version."""
    arrays, metadata = read_arrays(path)
    with wrap_read_errors(path, *READ_ERRORS):
        if metadata["version"] == 1:
            return _decode_version_1(arrays, metadata)
        table = decode_fields(path, arrays, metadata["fields"])
        if not table.columns:
            raise ValueError("it has no fields")
        if any("strings" in entry for entry in metadata["fields"]):
            raise ValueError("it is an entry of the cache")
        return table._replace(has_dict_batches=bool(metadata["has_dict_batches"]))


def _decode_version_1(arrays: Sequence[PackedArray], metadata: Mapping[str, Any]) -> SampleTable:
    values = {array.name: array.values for array in arrays if array.offsets is None}
    values |= {name: values[name].view(get_bfloat16()) for name in metadata["bfloat16"]}
    has_known_layout = bool(metadata.get("channels_last"))
    columns = {"image": Column(values["image"], FieldKind.IMAGE, has_known_layout=has_known_layout)}
    if "label" in values:
        columns["label"] = Column(
            values["label"],
            FieldKind.CLASS_LABEL,
            class_names=metadata["class_names"] and tuple(map(str, metadata["class_names"])),
            class_count=metadata["num_classes"] and int(metadata["num_classes"]),
        )
    return SampleTable(columns)
