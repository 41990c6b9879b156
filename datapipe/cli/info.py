"""`datapipe info`: the contents of a data set, and its anomalies."""

import argparse
import hashlib
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datapipe.cli.common import (
    find_invalid_fields,
    format_megabytes,
    load_selected_splits,
    select_inspected_samples,
)
from datapipe.core.columns import BaseColumn, Column, IndirectColumn
from datapipe.core.errors import DataError
from datapipe.core.formatting import escape_control_characters, format_table
from datapipe.core.schema import FieldKind
from datapipe.dataset import DataSet
from datapipe.sources.store.spool import iterate_blocks

_MAX_CLASSES = 50
_MAX_EXAMPLES = 5
_BAR_WIDTH = 30
_ROWS_PER_READ = 32


class _Scan(NamedTuple):
    indices: NDArray[np.int64]  # Of the samples that were inspected.
    digests: NDArray[Any]
    is_constant: NDArray[np.bool_]  # Whether all of an image's pixels are equal.
    byte_count: int


def run_info(options: argparse.Namespace) -> str:
    format_name, splits = load_selected_splits(options, omits_invalid=True)
    scans = {name: _scan_split(data) for name, data in splits.items() if _has_images(data)}
    summaries = {name: _summarize_split(data, scans.get(name)) for name, data in splits.items()}
    anomalies = _find_anomalies(splits, summaries, scans)
    findings = [_create_finding(*item) for item in anomalies if item[-1]]
    if options.json:
        source = {"path": options.path, "format": format_name}
        return json.dumps({**source, "splits": summaries, "suspicious": findings}, indent=2)
    rows = [
        [
            name,
            f"{summary['samples']:,}",
            _format_shape(summary["shape"] or ()),
            summary["dtype"] or "",
            format_megabytes(summary["bytes"]),
            _format_channel_values(summary["mean"]),
            _format_channel_values(summary["std"]),
        ]
        for name, summary in summaries.items()
    ]
    messages = "".join(f"\n  {escape_control_characters(f['message'])}" for f in findings)
    has_images = any(summary["dtype"] for summary in summaries.values())
    headers = ["split", "samples", "shape", "dtype", "size", "mean", "std"]
    if not has_images:
        headers, *rows = ([*row[:2], row[4]] for row in [headers, *rows])
    blocks = [
        escape_control_characters(f"{options.path}: {format_name}"),
        format_table(headers, rows),
        _format_fields({name: summary["fields"] for name, summary in summaries.items()}),
        "\n".join(
            escape_control_characters(
                f"{name}: the size, statistics and checks are from {summary['inspected']:,} images"
            )
            for name, summary in summaries.items()
            if "inspected" in summary
        ),
        _format_histogram({name: s["classes"] for name, s in summaries.items() if s["classes"]}),
        f"Anomalies:{messages}" if messages else "No anomalies were found.",
    ]
    return "\n\n".join(filter(None, blocks))


def _format_shape(shape: Sequence[int | None]) -> str:
    return " x ".join("?" if length is None else str(length) for length in shape)


def _format_fields(splits: Mapping[str, Sequence[Mapping[str, Any]]]) -> str:
    """Return a row for each field, or for each form of it if the splits differ."""
    rows: dict[tuple[str, ...], list[str]] = {}
    for split, fields in splits.items():
        for field in fields:
            shape, use = _format_shape(field["shape"]), "default" if field["default"] else "fields="
            key = field["name"], field["kind"], shape or "scalar", field["dtype"], use
            rows.setdefault(key, []).append(split)
    headers = ["field", "kind", "shape", "dtype", "in batches", "splits"]
    cells = [[*key, ", ".join(names)] for key, names in rows.items()]
    return format_table(headers, cells, left_column_count=len(headers))


def _format_channel_values(values: list[float | None]) -> str:
    text = " ".join("nan" if value is None else f"{value:.4f}" for value in values[:4])
    return text + " ..." * (len(values) > 4)


def _format_histogram(splits: dict[str, list[dict[str, Any]]]) -> str:
    counts = [{(c["label"], c["name"]): c["count"] for c in classes} for classes in splits.values()]
    totals = {key: sum(c.get(key, 0) for c in counts) for key in sorted(set().union(*counts))}
    max_total = max(totals.values(), default=1)
    rows = [
        [
            str(label) if name in (None, str(label)) else f"{label} {name}",
            *(f"{split_counts.get((label, name), 0):,}" for split_counts in counts),
            ("#" * round(_BAR_WIDTH * total / max_total)).ljust(_BAR_WIDTH, "."),
        ]
        for (label, name), total in list(totals.items())[:_MAX_CLASSES]
    ]
    omitted_count = len(totals) - len(rows)
    footer = f"\nand {omitted_count:,} more classes, which --json lists" if omitted_count else ""
    return format_table(["class", *splits, ""], rows) + footer if rows else ""


def _has_images(data: DataSet) -> bool:
    field = data._table.schema.get(data._table.find_name(FieldKind.IMAGE) or "")
    return field is not None and field.kind is FieldKind.IMAGE


def _count_bytes(column: BaseColumn, scan: _Scan | None) -> int:
    if column.field.kind is FieldKind.TEXT:
        return sum(len(text.encode(errors="surrogatepass")) for text in column.read_rows())
    if not column.field.is_ragged:
        return column.row_count * column.field.byte_count
    if not isinstance(column, IndirectColumn):  # The size of its pixels is estimated.
        return scan.byte_count * column.row_count // len(scan.indices) if scan else 0
    return int(column.sizes.prod(axis=1).sum()) * column.segments[0].field.byte_count


def _summarize_split(data: DataSet, scan: _Scan | None) -> dict[str, Any]:
    labels, names, table = data.raw_labels, data.class_names, data._table.apply_selection()
    images = table.schema.get(table.find_name(FieldKind.IMAGE) or "")
    is_sampled = scan and len(scan.indices) < len(data)
    inspected = data.subset(scan.indices) if scan and is_sampled else data
    mean, std = (
        [v if math.isfinite(v) else None for v in values.tolist()]
        for values in (inspected.stats() if scan else np.empty((2, 0)))
    )
    classes = None
    if labels is not None and data.num_classes:
        if labels.ndim == 2:  # One-hot or multi-label rows.
            labels = (labels > 0).nonzero()[1]
        label_counts = zip(
            *(a.tolist() for a in np.unique(labels, return_counts=True)), strict=True
        )
        classes = [
            {"label": n, "name": names[n] if names and n >= 0 else None, "count": count}
            for n, count in label_counts
        ]
    return {
        "samples": len(data),
        "shape": images and images.shape,
        "dtype": images and images.dtype.name,
        **({"inspected": len(inspected)} if is_sampled else {}),
        "bytes": sum(
            _count_bytes(c, scan)
            for c in table.columns.values()
            if not images or c.field.kind is FieldKind.IMAGE
        ),
        "fields": [
            {
                "name": name,
                "kind": field.kind,
                "shape": field.shape,
                "dtype": "str" if field.kind is FieldKind.TEXT else field.dtype.name,
                "default": name in table.columns,
            }
            for name, column in data._table.load_columns().items()
            for field in [column.field]
        ],
        "mean": mean,
        "std": std,
        "classes": classes,
    }


def _create_finding(
    kind: str, split: str, description: str, items: Sequence[Any]
) -> dict[str, Any]:
    count, examples = len(items), np.asarray(items[:_MAX_EXAMPLES]).tolist()
    listed = ", ".join(map(str, examples)) + ", ..." * (count > len(examples))
    message = f"{split}: {count:,} {description}: {listed}"
    return {"kind": kind, "split": split, "count": count, "examples": examples, "message": message}


def _find_anomalies(
    splits: Mapping[str, DataSet], summaries: Mapping[str, Any], scans: Mapping[str, _Scan]
) -> Iterator[tuple[str, str, str, Sequence[Any]]]:
    """Yield (kind, split, description, affected items) for each check."""
    all_labels = {c["label"] for summary in summaries.values() for c in summary["classes"] or ()}
    for split, data in splits.items():
        if classes := summaries[split]["classes"]:
            names, present = data.class_names, {c["label"] for c in classes}
            expected = [n for n, name in enumerate(names) if name != "N/A"] if names else all_labels
            absent = [names[n] if names else n for n in sorted(set(expected) - present) if n >= 0]
            yield "absent_classes", split, "class(es) without samples", absent
        errors = list(find_invalid_fields(data).values())
        yield "invalid_fields", split, "column(s) that cannot be a field", errors
        yield "skipped", split, "skipped file(s)", list(data.skipped)
        if split not in scans:
            continue
        indices, digests, is_constant, _ = scans[split]
        is_duplicate = np.ones(len(indices), np.bool_)
        is_duplicate[np.unique(digests, return_index=True)[1]] = False
        duplicates = indices[is_duplicate].tolist()
        yield "duplicates", split, "exact duplicate(s) of earlier images, at indices", duplicates
        yield "constant", split, "constant image(s), at indices", indices[is_constant].tolist()
    for (first, scan), (second, other) in itertools.combinations(scans.items(), 2):
        shared = other.indices[np.isin(other.digests, scan.digests)].tolist()
        yield "shared", second, f"image(s) shared with {first}, at indices", shared


def _scan_split(data: DataSet) -> _Scan:
    """Inspect every decoded image, or a sample of those that are encoded."""
    indices, table = select_inspected_samples(data), data._plan.table
    name = data._get_image_name("info")
    if not len(indices):
        raise DataError(f"no image can be read: {next(iter(data.skipped.items()))}")
    blocks: Iterable[NDArray[Any]]
    if isinstance(column := table.columns[name], Column):
        blocks = iterate_blocks(column.read_rows(), table.row_indices)
    else:
        batches = (indices[i : i + _ROWS_PER_READ] for i in range(0, len(indices), _ROWS_PER_READ))
        blocks = (image[np.newaxis] for b in batches for image in table.read_samples(name, b))
    digests, is_constant, byte_count = bytearray(), [], 0
    for block in blocks:
        byte_count += block.nbytes
        rows = np.ascontiguousarray(block).reshape(len(block), -1).view(np.uint8)
        pixel_bytes = block.itemsize * (block.shape[3] if block.ndim == 4 else 1)
        is_constant.append((rows[:, pixel_bytes:] == rows[:, :-pixel_bytes]).all(axis=1))
        digests += b"".join(hashlib.sha256(row.data).digest()[:16] for row in rows)
    scanned = np.frombuffer(digests, "S16"), np.concatenate(is_constant)
    return _Scan(indices, *scanned, byte_count)
