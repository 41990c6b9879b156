"""`datapipe cache`: list or clear the decoded data sets and the compiled kernels."""

import argparse
import json

from datapipe.cli.common import format_megabytes
from datapipe.core.cache_files import get_cache_directory
from datapipe.core.formatting import escape_control_characters, format_table
from datapipe.devices import kernel_cache
from datapipe.sources.store import cache


def run_cache(options: argparse.Namespace) -> str:
    is_listing = options.action == "list"
    directory, kernel_directory = get_cache_directory(), kernel_cache.get_kernel_directory()
    if is_listing:
        entries, kernels = cache.list_entries(), kernel_cache.list_entries(kernel_directory)
    else:
        entries, kernels = cache.clear_entries(), kernel_cache.evict_entries(kernel_directory)
    kernel_bytes = sum(kernels.values())
    problem = kernel_cache.find_directory_problem(kernel_directory)
    if options.json:
        records = [{**entry._asdict(), "path": str(entry.path)} for entry in entries]
        report = {
            "folder": str(directory),
            "entries" if is_listing else "removed": records,
            "kernels": {"count": len(kernels), "size": kernel_bytes, "unused_reason": problem},
        }
        return json.dumps(report, indent=2)
    verb, entry_bytes = "" if is_listing else "removed ", sum(entry.size for entry in entries)
    lines = [
        f"{directory}: {verb}{len(entries):,} entries, {format_megabytes(entry_bytes)}",
        f"{kernel_directory}: {verb}{len(kernels):,} kernels, {format_megabytes(kernel_bytes)}",
    ]
    if problem:
        lines.append(f"the kernel cache is not used: {problem}")
    summary = "\n".join(map(escape_control_characters, lines))
    if not (is_listing and entries):
        return summary
    rows = [[entry.source, entry.split, format_megabytes(entry.size)] for entry in entries]
    return f"{format_table(['source', 'split', 'size'], rows, left_column_count=2)}\n\n{summary}"
