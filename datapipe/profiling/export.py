"""Exports laps as an Arrow table, JSON, a Chrome trace or a plot."""

import dataclasses
import functools
import io
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipe.core.formatting import truncate_text
from datapipe.profiling.timer import EpochTiming, sum_sections


def export_arrow(laps: Sequence[EpochTiming]) -> Any:
    import pyarrow as pa

    types: dict[Any, Any] = {int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
    types[dict[str, float]] = pa.map_(pa.string(), pa.float64())
    schema = pa.schema([(f.name, types[f.type]) for f in dataclasses.fields(EpochTiming)])
    rows = list(map(dataclasses.asdict, laps))
    for row in rows:  # Arrow rejects the lone surrogates that filenames can contain.
        row["sections"] = [
            (name.encode(errors="backslashreplace").decode(), seconds)
            for name, seconds in row["sections"].items()
        ]
    return pa.Table.from_pylist(rows, schema)


def export_json(
    laps: Sequence[EpochTiming], load_seconds: float, compile_seconds: float, verdict: str
) -> str:
    setup = {"load_seconds": load_seconds, "compile_seconds": compile_seconds}
    rows = list(map(dataclasses.asdict, laps))
    return json.dumps({**setup, "laps": rows, "verdict": verdict}, indent=2)


def export_trace(laps: Sequence[EpochTiming]) -> str:
    """Return a trace with each epoch at its start time, and a track for each kind of total."""
    tracks: dict[tuple[str, str], int] = {}
    events, origin = [], min((lap.started for lap in laps), default=0.0)
    for lap in laps:
        epoch = f"epoch {lap.epoch}{' (partial)' * lap.partial}"
        spans = [
            (("", "epochs"), epoch, lap.seconds),
            (("total of ", "data wait"), "data wait", lap.data_seconds),
            *((("total of section ", name), name, s) for name, s in lap.sections.items()),
        ]
        for track, name, seconds in spans:
            times = {"ts": 1e6 * (lap.started - origin), "dur": 1e6 * seconds}
            counts = {"batches": lap.batches, "samples": lap.samples}
            track_id = tracks.setdefault(track, len(tracks) + 1)
            events.append({"name": name, "ph": "X", "tid": track_id, **times, "args": counts})
    for track, track_id in tracks.items():
        metadata = {"name": "".join(track)}
        events.append({"name": "thread_name", "ph": "M", "tid": track_id, "args": metadata})
    return json.dumps({"traceEvents": [{**event, "pid": os.getpid()} for event in events]})


_MAX_BARS = 100  # More laps are drawn as a step plot, which is faster and does not alias.
_SECTION_COLORS = "C0", "C1", "C9", "C4", "C2", "C8", "C5", "C6"
_MAX_LABEL_LENGTH = 28
_DPI = 150


def plot_laps(laps: Sequence[EpochTiming], path: str | os.PathLike[str] | None) -> Any:
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import FuncFormatter, MaxNLocator
    except ImportError as error:
        raise RuntimeError("plot() requires matplotlib: run `pip install matplotlib`") from error
    if not laps:
        raise ValueError("plot() requires at least one lap, but no epoch has ended")

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes, positions = figure.subplots(), np.arange(len(laps))
    scale, unit = (1000, "ms") if max(lap.seconds for lap in laps) < 10 else (1, "s")
    bottom, artists, names = np.zeros(len(laps)), list[Any](), []
    for name, color, seconds in _iterate_layers(laps):
        top = scale * seconds
        if len(laps) <= _MAX_BARS:
            artists.append(axes.bar(positions, top - bottom, bottom=bottom, color=color))
        else:
            edges = np.arange(len(laps) + 1) - 0.5
            artists.append(axes.stairs(top, edges, baseline=bottom, fill=True, color=color))
        names.append(truncate_text(name, _MAX_LABEL_LENGTH))
        bottom = top

    ticks = {x: f"{lap.epoch}{'*' * lap.partial}" for x, lap in enumerate(laps)}
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: ticks.get(round(x), "")))
    axes.set_xlabel("epoch" + " (* partial)" * any(lap.partial for lap in laps))
    axes.set(ylabel=f"time ({unit})", ylim=(0, 1.05 * bottom.max() or 1))
    axes.spines[["top", "right"]].set_visible(False)
    # Set the labels afterward: `legend` parses "$" as math and can omit "_name".
    blanks = [" "] * len(names)
    legend = figure.legend(artists[::-1], blanks, loc="outside right upper", frameon=False)
    for text, name in zip(legend.get_texts(), names[::-1], strict=True):
        text.set(text=name, parse_math=False, usetex=False)
    if path is not None:
        figure.savefig(path, dpi=_DPI)
    # Notebooks display only pyplot's figures automatically.
    vars(figure)["_repr_png_"] = functools.partial(_render_png, figure)
    return figure


def _iterate_layers(laps: Sequence[EpochTiming]) -> Iterator[tuple[str, str, NDArray[np.float64]]]:
    """Yield each layer's name, color and top. Sections can overlap, so tops are capped per lap."""
    totals = sum_sections(laps)
    longest = sorted(totals, key=totals.__getitem__, reverse=True)[: len(_SECTION_COLORS)]
    lap_seconds = np.array([lap.seconds for lap in laps])
    top = np.minimum(lap_seconds, [lap.data_seconds for lap in laps])
    yield "waiting for data", "C3", top
    for name, color in zip((n for n in totals if n in longest), _SECTION_COLORS, strict=False):
        top = np.minimum(lap_seconds, np.add(top, [lap.sections.get(name, 0) for lap in laps]))
        yield name, color, top
    yield ("other compute", "0.75", lap_seconds) if totals else ("compute", "C0", lap_seconds)


def _render_png(figure: Any) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()
