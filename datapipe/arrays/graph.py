"""The expression graph that tracing builds.

A node is a flat sequence of values. It has no shape: its leaves hold the layouts. A node's name is
an operation of `kernels.operations`, or one of these leaves:

    constant   detail: the value
    argument   detail: a function that computes the value from the call's arguments
    load       detail: (Buffer, Layout in bytes)
    index      detail: a Layout, whose offset is the value
    state      detail: (Reduction, index into its state)
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from datapipe.arrays import layout
from datapipe.arrays.layout import Layout
from datapipe.core.schema import DType, is_float


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    name: str
    dtype: DType
    operands: tuple[Node, ...]
    detail: Any
    boundaries: frozenset[int]  # Of all layouts in this subgraph.
    is_reduced: bool  # Whether this subgraph has a state leaf.
    creation_index: int = field(default_factory=itertools.count().__next__)


@dataclass(frozen=True, eq=False)
class Buffer:
    """An input array, or an array that stores the `size` values of `node`."""

    name: str
    node: Node | None = None
    size: int = 0


@dataclass(frozen=True)
class Reduction:
    reducer: str
    inputs: tuple[Node, ...]  # The state of a single element.
    pattern: Layout


def create_trace_error(construct: str, remedy: str = "") -> TypeError:
    return TypeError(f"cannot trace {construct}" + (f": {remedy}" if remedy else ""))


def collect_boundaries(base_layout: Layout | None, nodes: Iterable[Node]) -> frozenset[int]:
    return layout.get_boundaries(base_layout or ()).union(*(node.boundaries for node in nodes))


def walk_nodes(roots: Iterable[Node]) -> list[Node]:
    """Return `roots` and their transitive operands in topological order."""
    visited, stack = set(), list(roots)
    while stack:
        if (node := stack.pop()) not in visited:
            visited.add(node)
            stack += node.operands
    return sorted(visited, key=lambda node: node.creation_index)


class Graph:
    """Interns nodes, which eliminates common subexpressions."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self.buffers: dict[tuple[Node, int], Buffer] = {}
        self.constants: dict[Buffer, Any] = {}  # Arrays that the traced function captures.

    def create_node(self, name: str, dtype: DType, *operands: Node, detail: Any = None) -> Node:
        key = name, dtype, operands, detail
        if key not in self._nodes:
            leaf_layout = detail[1] if name == "load" else detail if name == "index" else ()
            boundaries = collect_boundaries(leaf_layout, operands)
            is_reduced = name == "state" or any(operand.is_reduced for operand in operands)
            self._nodes[key] = Node(*key, boundaries, is_reduced)
        return self._nodes[key]

    def create_constant(self, value: Any, dtype: DType) -> Node:
        rounded = np.array(value, dtype)
        literal = float(rounded).hex() if is_float(dtype) else int(rounded)
        return self.create_node("constant", dtype, detail=literal)

    def cast_node(self, node: Node, dtype: DType) -> Node:
        return node if node.dtype == dtype else self.create_node("astype", dtype, node)

    def materialize_node(self, node: Node, size: int) -> Node:
        """Return a load from a temporary buffer in which an earlier kernel stores `node`."""
        buffer = self.buffers.setdefault((node, size), Buffer("temporary", node, size))
        contiguous = layout.merge_axes([(size, node.dtype.itemsize)])
        return self.create_node("load", node.dtype, detail=(buffer, contiguous))

    def replace_leaves(self, root: Node, replace_leaf: Callable[[Node], Node]) -> Node:
        replacements: dict[Node, Node] = {}
        for node in walk_nodes([root]):
            operands = [replacements[operand] for operand in node.operands]
            if operands:
                replacements[node] = self.create_node(node.name, node.dtype, *operands)
            else:
                replacements[node] = replace_leaf(node)
        return replacements[root]

    def broadcast_node(self, root: Node, pattern: Layout) -> Node:
        """Broadcast `root` by `pattern`, whose broadcast boundaries must nest with `root`'s."""

        def replace_leaf(leaf: Node) -> Node:
            if leaf.name != "load":
                return leaf
            new_layout = layout.broadcast_layout(leaf.detail[1], pattern)
            return self.create_node("load", leaf.dtype, detail=(leaf.detail[0], new_layout))

        return self.replace_leaves(root, replace_leaf)
