"""Writing packed files, and the codecs of their encoded images. `store.pack` has the format."""

import os
from pathlib import Path

from datapipe.core.columns import BaseColumn, Column, IndirectColumn, SampleTable
from datapipe.core.errors import escape_message
from datapipe.core.validation import validate_integer
from datapipe.sources.store.arrow_arrays import is_packed_file
from datapipe.sources.store.column_codec import CODECS, PLAIN_CODEC, TILED_CODEC, EncodedValues
from datapipe.sources.store.pack import write_table


def write_packed_split(
    path: str | os.PathLike[str],
    table: SampleTable,
    max_size: int | None = None,
    quality: int | None = None,
) -> None:
    """Write the samples of `table`. This replaces an earlier packed file, and no other file.

    Args:
        path: The file.
        table: The samples.
        max_size: The longest side that an image keeps.
        quality: Stores images as tiled JPEG of this quality.
    """
    max_size = None if max_size is None else validate_integer("max_size", max_size, 1)
    quality = None if quality is None else validate_integer("quality", quality, 1, 100)
    path = Path(path).expanduser().resolve()
    if path.exists() and (path.is_dir() or (path.stat().st_size and not is_packed_file(path))):
        raise FileExistsError(escape_message(f"{path} exists and is not a packed data set"))
    if not path.parent.is_dir():
        raise FileNotFoundError(
            escape_message(f"cannot write {path}: its directory does not exist")
        )
    is_decoded = all(isinstance(c, Column | IndirectColumn) for c in table.columns.values())
    if max_size or quality or not is_decoded:
        from datapipe.sources.photos.packing import encode_table

        table = encode_table(path, table, max_size, quality)
    write_table(path, table)


def register_codecs() -> None:
    """Let packed files and cache entries hold encoded images."""
    CODECS.update(dict.fromkeys([PLAIN_CODEC, TILED_CODEC], _open_images))


def _open_images(source_name: object, values: EncodedValues) -> BaseColumn:
    from datapipe.sources.photos.packing import open_packed_column  # It imports the decoders.

    return open_packed_column(source_name, values)
