"""The stopwatch's report."""

from collections.abc import Mapping, Sequence

from datapipe.core.formatting import format_paragraph, format_table, truncate_text
from datapipe.profiling.timer import EpochTiming, sum_sections

_MAX_ROWS = 50
_MAX_NAME_LENGTH = 60
_MIN_BOTTLENECK_FRACTION = 0.05  # With less waiting than this, the verdict names no bottleneck.
_PHASES = "read", "decode", "transform"
_COLUMNS = "batches", "samples", "time", "samples/s", "data", "compute", "median", "p99", "max"


class Report(str):
    """A string that displays unquoted at a prompt, and as HTML tables in a notebook."""

    verdict = ""
    _html = ""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def create_report(
    laps: Sequence[EpochTiming],
    setup_seconds: Mapping[str, float],
    external_sections: Mapping[str, float],
    estimated_bottleneck: str | None,
    decoding_advice: str,
    elapsed_ms: float,
) -> Report:
    verdict = (
        _format_verdict(laps, estimated_bottleneck, decoding_advice)
        if laps
        else f"No epoch has ended; {elapsed_ms:,.1f} ms elapsed."
    )
    setup = ", ".join(f"{name} {_format_duration(s)}" for name, s in setup_seconds.items() if s)
    legend = "Median, p99 and max are per-batch wait times."
    legend += " * marks a partial epoch." * any(lap.partial for lap in laps)
    sections = _format_section_rows(laps, external_sections)

    def render_report(as_html: bool) -> str:
        blocks = [format_paragraph(f"Setup: {setup}", as_html)] if setup else []
        if laps:
            table = format_table(["epoch", *_COLUMNS], _format_lap_rows(laps), as_html)
            blocks.append(f"{table}\n{format_paragraph(legend, as_html)}")
        if phases := _sum_phases(laps):
            times = ", ".join(f"{name} {_format_duration(s)}" for name, s in phases.items())
            blocks.append(format_paragraph(f"Data time, summed over threads: {times}", as_html))
        if sections:
            blocks.append(format_table(["section", "time", "fraction"], sections, as_html))
        return "\n\n".join([*blocks, format_paragraph(verdict, as_html)])

    report = Report(render_report(as_html=False))
    report.verdict, report._html = verdict, render_report(as_html=True)
    return report


def _format_lap_rows(laps: Sequence[EpochTiming]) -> list[list[str]]:
    def format_row(lap: EpochTiming) -> list[str]:
        waits = map(_format_duration, (lap.median_wait, lap.p99_wait, lap.worst_wait))
        return [f"{lap.epoch}{'*' * lap.partial}", *_format_totals([lap]), *waits]

    if len(laps) <= _MAX_ROWS:
        rows = list(map(format_row, laps))
    else:
        half, ellipsis_row = _MAX_ROWS // 2, ["...", *[""] * len(_COLUMNS)]
        rows = [*map(format_row, laps[:half]), ellipsis_row, *map(format_row, laps[-half:])]
    max_wait = _format_duration(max(lap.worst_wait for lap in laps))
    return [*rows, ["total", *_format_totals(laps), "", "", max_wait]] if len(laps) > 1 else rows


def _sum_times(laps: Sequence[EpochTiming]) -> tuple[float, float]:
    """Return the total time and the time spent waiting for data."""
    seconds = sum(lap.seconds for lap in laps)
    return seconds, min(seconds, sum(lap.data_seconds for lap in laps))


def _compute_fraction(seconds: float, total_seconds: float) -> float:
    return seconds / total_seconds if total_seconds else 0.0  # A coarse clock can measure 0.


def _format_totals(laps: Sequence[EpochTiming]) -> list[str]:
    (seconds, data_seconds), sample_count = _sum_times(laps), sum(lap.samples for lap in laps)
    return [
        _format_count(sum(lap.batches for lap in laps)),
        _format_count(sample_count),
        _format_duration(seconds),
        _format_count(sample_count / seconds) if seconds else "-",
        _format_duration(data_seconds),
        _format_duration(seconds - data_seconds),
    ]


def _format_three_digits(value: float) -> str:
    return f"{value:.{(value < 9.995) + (value < 99.95)}f}"


def _format_count(value: float) -> str:
    """Format `value` in at most nine characters."""
    if value < 10 and not isinstance(value, int):
        return _format_three_digits(value)
    if round(value) < 1e7:
        return f"{value:,.0f}"
    scale, unit = (1e6, "M") if value < 999.5e6 else (1e9, "G") if value < 1e12 else (1e12, "T")
    return _format_three_digits(value / scale) + unit


def _format_duration(seconds: float) -> str:
    """Format `seconds` in at most seven characters."""
    for scale, unit, limit in (1e6, "us", 999.5), (1e3, "ms", 999.5), (1, "s", 9999.5):
        if seconds * scale < limit:
            return f"{_format_three_digits(seconds * scale)} {unit}" if seconds else "0"
    return f"{_format_three_digits(seconds / 3600)} h"


def _format_section_rows(
    laps: Sequence[EpochTiming], external_sections: Mapping[str, float]
) -> list[list[str]]:
    total_seconds, _ = _sum_times(laps)
    rows = [
        (name, seconds, f"{_compute_fraction(seconds, total_seconds):.0%}")
        for name, seconds in sum_sections(laps).items()
    ]
    rows += [(name, seconds, "between epochs") for name, seconds in external_sections.items()]
    return [[truncate_text(n, _MAX_NAME_LENGTH), _format_duration(s), f] for n, s, f in rows]


def _sum_phases(laps: Sequence[EpochTiming]) -> dict[str, float]:
    """Return the time of each phase of decoded images, or nothing if there are none."""
    phases = {n: sum(getattr(lap, f"{n}_seconds") for lap in laps) for n in _PHASES}
    return phases if any(phases.values()) else {}


def _format_verdict(
    laps: Sequence[EpochTiming], estimated_bottleneck: str | None, decoding_advice: str
) -> str:
    laps = [lap for lap in laps if not lap.partial] or laps
    seconds, data_seconds = _sum_times(laps)
    fraction, bottleneck = _compute_fraction(data_seconds, seconds), estimated_bottleneck
    if sum(lap.apply_seconds for lap in laps) > data_seconds / 2:
        bottleneck = "the Python function in Apply"
    elif sum(lap.data_seconds for lap in laps if lap.from_disk) > data_seconds / 2:
        bottleneck = "the disk, because the mapped file is not in the page cache"
    elif phases := _sum_phases(laps):
        bottleneck = {
            "read": "reading files: pack them with save(path, max_size=512, quality=90)",
            "decode": f"decoding: {decoding_advice}",
            "transform": f"{estimated_bottleneck}: pass device='cuda' or a smaller output size",
        }[max(phases, key=phases.__getitem__)]
    if fraction < 0.99:
        effect = f"give a speedup of at most {1 / (1 - fraction):.2f}x"
    else:
        effect = "remove nearly all of it"
    if bottleneck and fraction >= _MIN_BOTTLENECK_FRACTION:
        effect += f"; the likely bottleneck is {bottleneck}"
    return f"Data waits take {fraction:.0%} of the time, so a zero-cost loader would {effect}."
