"""A sequence of many paths that has no Python object for each."""

import bisect
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from datapipe.core.errors import DataError


class PathList(Sequence[str]):
    """Paths in blocks, such as one for each class directory.

    Args:
        blocks: Each has a prefix, which is empty or a directory with its final separator, the rest
            of each of its paths, separated by null characters, and their count.
    """

    def __init__(self, blocks: Iterable[tuple[str, str, int]]) -> None:
        self.blocks = list(blocks)
        self._starts = [0, *itertools.accumulate(count for _, _, count in self.blocks)]
        self._offsets: dict[int, NDArray[np.int64]] = {}  # Of the names in a block, on first use.

    @classmethod
    def from_paths(cls, paths: Iterable[str | os.PathLike[str]]) -> "PathList":
        if isinstance(paths, PathList):
            return paths
        strings = [os.fspath(path) for path in paths]
        prefix = _find_common_directory(strings)
        names = "\0".join([path[len(prefix) :] for path in strings])
        if names.count("\0") > max(0, len(strings) - 1):
            invalid = next(path for path in strings if "\0" in path)
            raise DataError(f"a path must not contain a null character, got {invalid!r}")
        return cls([(prefix, names, len(strings))] if strings else [])

    @functools.cached_property
    def root(self) -> str:
        """The prefix of every path."""
        return _find_common_directory([prefix for prefix, _, _ in self.blocks])

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[str]:
        return (prefix + name for prefix, names, _ in self.blocks for name in names.split("\0"))

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        selected = range(len(self))[index]
        if isinstance(selected, range):
            return [self[position] for position in selected]
        block_index = bisect.bisect(self._starts, selected) - 1
        prefix, names, _ = self.blocks[block_index]
        if not (position := selected - self._starts[block_index]):  # This needs no offsets.
            return prefix + (names[: names.index("\0")] if "\0" in names else names)
        if (offsets := self._offsets.get(block_index)) is None:
            characters = np.frombuffer(f"\0{names}\0".encode("utf-32-le", "surrogatepass"), "u4")
            offsets = self._offsets[block_index] = np.flatnonzero(characters == 0)
        return prefix + names[offsets.item(position) : offsets.item(position + 1) - 1]

    def __reduce__(self) -> tuple[Any, ...]:
        return PathList, (self.blocks,)


def concatenate_paths(parts: Sequence[Sequence[str]]) -> Sequence[str]:
    """Return the paths of all parts, which stay compact if one part is."""
    if not any(isinstance(part, PathList) for part in parts):
        return list(itertools.chain.from_iterable(parts))
    return PathList(block for part in parts if part for block in PathList.from_paths(part).blocks)


def _find_common_directory(paths: list[str]) -> str:
    prefix = os.path.commonprefix(paths)  # noqa: RUF071
    return prefix[: prefix.rfind(os.sep) + 1]
