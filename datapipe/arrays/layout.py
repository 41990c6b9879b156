"""Shape-independent memory layouts.

A layout is a tuple of (length, stride) pairs, outermost first, that maps an element's flat C-order
index to an offset. Reshaping does not change it. A pattern is the layout of a broadcast or of a
reduction's outputs: its stride is 0 along the broadcast or reduced axes. A boundary is the number
of elements in one step of an outer axis.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

Layout: TypeAlias = tuple[tuple[int, int], ...]


def merge_axes(axes: Iterable[tuple[int, int]]) -> Layout:
    """Return the equivalent layout with the fewest axes."""
    layout: list[tuple[int, int]] = []
    for length, stride in axes:
        if layout and layout[-1][1] == length * stride:
            length *= layout.pop()[0]
        if length > 1:
            layout.append((length, stride))
    return tuple(layout)


def create_pattern(shape: Sequence[int], repeated: Sequence[bool]) -> Layout:
    """Return the contiguous layout of `shape`, with stride 0 along the repeated axes."""
    lengths = [1 if repeated[axis] else length for axis, length in enumerate(shape)]
    strides = [0 if repeated[i] else math.prod(lengths[i + 1 :]) for i in range(len(shape))]
    return merge_axes(zip(shape, strides, strict=True))


def compute_offset(layout: Layout, flat_index: int) -> int:
    offset = 0
    for length, stride in reversed(layout):
        flat_index, index = divmod(flat_index, length)
        offset += index * stride
    return offset


def get_boundaries(layout: Layout) -> frozenset[int]:
    """Return the element count of one step of each axis but the innermost."""
    return frozenset(math.prod(n for n, _ in layout[axis:]) for axis in range(1, len(layout)))


def are_nested(boundaries: Iterable[int]) -> bool:
    """Return whether each boundary divides the next, so that one set of axes has them all."""
    return all(outer % inner == 0 for inner, outer in itertools.pairwise(sorted(boundaries)))


def derive_axes(boundaries: Iterable[int], size: int) -> list[tuple[int, int]]:
    """Return (length, elements per step) of the axes with these boundaries, outermost first."""
    steps = sorted({1, *boundaries, size}, reverse=True)
    return [(outer // inner, inner) for outer, inner in itertools.pairwise(steps)] or [(1, 1)]


def get_broadcast_boundaries(pattern: Layout) -> frozenset[int]:
    """Return the boundaries that a value must support to be broadcast by `pattern`."""
    return frozenset(stride for _, stride in pattern if stride > 1)


def broadcast_layout(layout: Layout, pattern: Layout) -> Layout:
    """Return the layout of a value after it is broadcast by `pattern`."""
    axes = []
    for length, step in pattern:
        if step == 0:
            axes.append((length, 0))
        else:
            inner = [b // step for b in get_boundaries(layout) if step < b < step * length]
            axes += [(n, compute_offset(layout, s * step)) for n, s in derive_axes(inner, length)]
    return merge_axes(axes)
