"""The `profile`, `show`, `pack` and `download` subcommands. Each returns its output."""

import argparse
import functools
import warnings
from pathlib import Path
from urllib.parse import quote

from datapipe.cli.common import (
    find_invalid_fields,
    format_megabytes,
    load_augmented,
    load_selected_splits,
    validate_output_path,
)
from datapipe.core.formatting import escape_control_characters
from datapipe.dataset import DataSet
from datapipe.sources.downloads import download
from datapipe.sources.split_names import STANDARD_SPLITS
from datapipe.sources.store.arrow_arrays import is_packed_file


def run_pack(options: argparse.Namespace) -> str:
    if options.max_size or options.quality:  # Each image is decoded only as it is encoded.
        options.decode = options.decode or "per_batch"
    output, (_, splits) = Path(options.output), load_selected_splits(options)
    if len(splits) > 1 and output.suffix:
        raise ValueError(
            f"OUT must be a directory for the splits {', '.join(splits)}, got {output}: "
            "pass a directory or --split"
        )
    if len(splits) > 1 or options.output.endswith("/"):
        output.mkdir(exist_ok=True)
    for absent_split in () if options.split else set(STANDARD_SPLITS) - set(splits):
        if (stale := output / f"{absent_split}.arrow").exists():
            raise FileExistsError(f"{stale} would load as a split of the new data set: remove it")
    paths = [output / f"{quote(s, safe='')}.arrow" if output.is_dir() else output for s in splits]
    paths = [validate_output_path(options, path) for path in paths]
    return "\n".join(map(functools.partial(_pack_split, options), splits.values(), paths))


def _pack_split(options: argparse.Namespace, data: DataSet, path: Path) -> str:
    # `save` overwrites only packed files. Any other file is replaced after the write succeeds.
    can_overwrite = not path.exists() or is_packed_file(path)
    write_path = path if can_overwrite else path.with_name(f".{path.name}.new")
    omitted_count = len(data.skipped)
    with warnings.catch_warnings():  # The summary lists the omitted columns.
        warnings.filterwarnings("ignore", "save omitted")
        data.save(write_path, options.max_size, options.quality)
    sample_count = len(data) - (len(data.skipped) - omitted_count)
    write_path.replace(path)
    summary = f"wrote {path}: {sample_count:,} samples, {format_megabytes(path.stat().st_size)}"
    skipped = f", {len(data.skipped):,} skipped" if data.skipped else ""
    omitted = [f"  omitted {name!r}: {cause}" for name, cause in find_invalid_fields(data).items()]
    return "\n".join(map(escape_control_characters, [summary + skipped, *omitted]))


def run_download(options: argparse.Namespace) -> str:
    directory = download(options.name, options.output_directory, mirrors=options.mirror)
    return escape_control_characters(f"{options.name} is in {directory}")


def run_profile(options: argparse.Namespace) -> str:
    plot = options.plot and validate_output_path(options, options.plot)
    trace = options.trace and validate_output_path(options, options.trace)
    if plot and plot == trace:
        raise ValueError(f"--plot and --trace must be different files, got {plot} for both")
    data = load_augmented(options, device=options.device)
    for _ in range(options.epochs):
        for _ in data.batches(options.batch_size, shuffle=True):
            pass
    stopwatch = data.stopwatch
    if plot:
        stopwatch.plot(plot)
    if trace:
        trace.write_text(stopwatch.to_trace())
    note = "This loop has no training step: compare its epoch time with that of your training loop."
    return stopwatch.to_json() if options.json else f"{data}\n{stopwatch.report()}\n{note}"


def run_show(options: argparse.Namespace) -> str:
    output = validate_output_path(options, options.output)
    load_augmented(options).preview(options.count).save(output)
    return escape_control_characters(f"wrote {output}")
