"""Parquet and Arrow files as mappings of columns, each converted when asked for."""

import io
from collections.abc import Callable, Iterator
from functools import reduce
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from copt.demos.lazy import LazyMapping
from copt.demos.limits import spend
from copt.errors import InputError

_BATCH_ROWS = 4096


class Table(LazyMapping):
    """A struct's members are columns of their own, named 'struct/member'."""

    branches = ()

    def __init__(self, schema: pa.Schema, batches: Callable[[str], Iterator[pa.Array]]) -> None:
        self.decoders: dict[str, Callable[[list], np.ndarray]] = {}
        """For columns whose cells a format has encoded."""
        self._schema, self._batches = schema, batches
        self._entries = {"/".join(path): path for field in schema for path in _leaves(field)}
        self._converted: dict[str, Any] = {}

    def holds_text(self, name: str) -> bool:
        """Whether the column's cells are plain strings or bytes."""
        return str(self._schema.field(name).type) in ("string", "large_string", "binary", "large_binary")

    def _arrays(self, name: str) -> Iterator[pa.Array]:
        top, *members = self._entries[name]
        return (reduce(pa.StructArray.field, members, array) for array in self._batches(top) if len(array))

    def cells(self, name: str) -> Iterator[list]:
        """In batches. Only text: an extension type's library would make the cells, and Ray's unpickles them."""
        if not self.holds_text(name):
            raise InputError(f"{name!r} must hold plain text or bytes. Save the episodes as RLlib's recorder does.")
        return (array.to_pylist() for array in self._arrays(name))

    def __getitem__(self, name: str) -> Any:
        if name not in self._converted:
            decode = self.decoders.get(name)
            pieces = list(map(decode, self.cells(name)) if decode else map(_to_numpy, self._arrays(name))) or [[]]
            even = all(isinstance(piece, np.ndarray) and piece.shape[1:] == pieces[0].shape[1:] for piece in pieces)
            self._converted[name] = np.concatenate(pieces) if even else [row for piece in pieces for row in piece]
        return self._converted[name]


def read_parquet(stream: IO[bytes]) -> Table:
    """The footer's Arrow schema is hidden: an extension type there would have its library load it, as a pickle."""
    stream.seek(-8, io.SEEK_END)
    stream.seek(-8 - int.from_bytes(stream.read(4), "little"), io.SEEK_END)
    meta = pq.read_metadata(pa.BufferReader(b"PAR1" + stream.read().replace(b"ARROW:schema", b"arrow:hidden")))
    file = pq.ParquetFile(stream, metadata=meta)

    def batches(name: str) -> Iterator[pa.Array]:
        leaves = [i for i, path in enumerate(file.reader.column_paths) if path[0] == name]
        chunks = [meta.row_group(group).column(i) for group in range(meta.num_row_groups) for i in leaves]
        spend(size := sum(max(4 * chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks))
        rows = max(1, min(_BATCH_ROWS, 2**22 * meta.num_rows // max(size, 1)))
        for batch in file.iter_batches(rows, columns=[name], use_threads=False):
            spend(batch.nbytes - 2**23)  # dictionary-coded text can be far larger than declared
            yield batch.column(name)

    return Table(file.schema_arrow, batches)


def read_ipc(stream: IO[bytes], head: bytes) -> Table:
    """Either Arrow format: Minari writes files, Hugging Face streams."""
    source = pa.BufferReader(stream.getvalue()) if isinstance(stream, io.BytesIO) else pa.memory_map(stream.name)
    is_file, batches = head.startswith(b"ARROW"), []
    reader = pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
        batch.validate(full=True)  # first: even `nbytes` follows offsets, and they come from the file
        spend(max(batch.nbytes, batch.num_rows))
        batches.append(batch)
    return Table(reader.schema, lambda name: (batch.column(name) for batch in batches))


def _leaves(field: pa.Field) -> Iterator[tuple[str, ...]]:
    if pa.types.is_struct(field.type):
        yield from ((field.name, *path) for member in field.type for path in _leaves(member))
    else:
        yield (field.name,)


def _to_numpy(array: pa.Array) -> Any:
    """An array; or a list of arrays, where the rows are lists of different lengths."""
    if isinstance(array, pa.ExtensionArray):
        return _to_numpy(array.storage)
    if pa.types.is_dictionary(array.type):
        return _to_numpy(array.dictionary_decode())
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        values = _to_numpy(array.flatten())
        if isinstance(array, pa.FixedSizeListArray):
            sizes = np.full(len(array), array.type.list_size)
        else:
            sizes = np.diff(_to_numpy(array.offsets))
        if array.null_count:
            sizes[_to_numpy(array.is_null())] = 0
        if isinstance(values, np.ndarray) and len(sizes) and (sizes == sizes[0]).all():
            return values.reshape(len(array), sizes[0], *values.shape[1:])
        return [values[end - size : end] for size, end in zip(sizes.tolist(), sizes.cumsum().tolist(), strict=True)]
    if not array.null_count and (pa.types.is_floating(array.type) or pa.types.is_integer(array.type)):
        return np.from_dlpack(array)  # `to_numpy` would import pandas: half a second and 50 MB
    if not array.null_count and pa.types.is_boolean(array.type):
        return np.from_dlpack(array.cast(pa.uint8())).view(bool)
    return array.to_numpy(zero_copy_only=False)
