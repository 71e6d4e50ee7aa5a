"""Parquet and Arrow files as mappings of columns. Each is converted when asked for, a batch at a time."""

import io
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from copt.demos.draining import drain
from copt.demos.lazy import LazyMapping
from copt.demos.limits import spend
from copt.errors import InputError

_BATCH_VALUES = 2**17
_SMALL_BYTES = 2**22


class Table(LazyMapping):
    """A struct's members are columns of their own, named 'struct/member'."""

    branches = ()

    def __init__(self, schema: pa.Schema, small: pa.Table | None) -> None:
        """`small`: columns that were read in one pass, since a file for each episode makes every pass count."""
        self.decoders: dict[str, Callable[[list], np.ndarray]] = {}
        """For columns whose cells a format has encoded."""
        self._schema = schema
        self._small = {} if small is None else dict(zip(small.column_names, small.columns, strict=True))
        self._entries = {"/".join(path): path for field in schema for path in _leaves(field)}

    def _batches(self, name: str) -> Iterator[pa.Array]:
        raise NotImplementedError

    def holds_text(self, name: str) -> bool:
        return str(self._schema.field(name).type) in ("string", "large_string", "binary", "large_binary")

    def _arrays(self, name: str) -> Iterator[pa.Array]:
        top, *members = self._entries[name]
        for array in self._small[top].chunks if top in self._small else self._batches(top):
            for member in members:
                array = array.field(member)
            if len(array):
                yield array

    def cells(self, name: str) -> Iterator[list]:
        """In batches. Only text: an extension type's library would make the cells, and Ray's unpickles them."""
        if not self.holds_text(name):
            raise InputError(f"{name!r} must hold plain text or bytes. Save the episodes as RLlib's recorder does.")
        return (array.to_pylist() for array in self._arrays(name))

    def __getitem__(self, name: str) -> Any:
        decode = self.decoders.get(name)
        pieces = list(map(decode, self.cells(name)) if decode else map(_to_numpy, self._arrays(name)))
        if all(isinstance(piece, np.ndarray) and piece.shape[1:] == pieces[0].shape[1:] for piece in pieces):
            return drain(pieces) if pieces else np.empty(0)
        return [row for piece in pieces for row in piece]


class Parquet(Table):
    def __init__(self, stream: IO[bytes]) -> None:
        self._reader = pq.ParquetReader(pa.system_memory_pool())  # from where `drain` can give memory back
        self._reader.open(stream, metadata=_plain_metadata(stream), buffer_size=2**20, pre_buffer=False)
        self._tops = [path[0] for path in self._reader.column_paths]
        small = self._read_numbers() if stream.seek(0, io.SEEK_END) < _SMALL_BYTES else None
        super().__init__(self._reader.schema_arrow, small)

    def _read_numbers(self) -> pa.Table | None:
        """All columns but those of text, whose size is not known in advance; None if they are large."""
        schema = self._reader.metadata.schema
        text = {top for i, top in enumerate(self._tops) if schema.column(i).physical_type.endswith("BYTE_ARRAY")}
        leaves = [i for i, top in enumerate(self._tops) if top not in text]
        if not leaves or (size := self._declared_size(leaves)) >= _SMALL_BYTES:
            return None
        spend(size)
        return self._reader.read_all(leaves, use_threads=False)

    def _declared_size(self, leaves: list[int]) -> int:
        meta = self._reader.metadata
        chunks = [chunk for group in range(meta.num_row_groups) for chunk in map(meta.row_group(group).column, leaves)]
        return sum(max(4 * chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks)

    def _batches(self, name: str) -> Iterator[pa.Array]:
        meta, leaves = self._reader.metadata, [i for i, top in enumerate(self._tops) if top == name]
        spend(size := self._declared_size(leaves))
        rows = max(1, 4 * _BATCH_VALUES * meta.num_rows // max(size, 1))
        for batch in self._reader.iter_batches(rows, range(meta.num_row_groups), leaves, use_threads=False):
            spend(batch.nbytes - 16 * _BATCH_VALUES)  # dictionary-coded text can be far larger than declared
            yield batch.column(0)
        pa.default_memory_pool().release_unused()  # the decoded pages


def _plain_metadata(stream: IO[bytes]) -> pq.FileMetaData:
    """The footer with its Arrow schema hidden: an extension type there would have its library load it, as a pickle."""
    stream.seek(-8, io.SEEK_END)
    stream.seek(-8 - int.from_bytes(stream.read(4), "little"), io.SEEK_END)
    reader = pq.ParquetReader()
    reader.open(pa.BufferReader(b"PAR1" + stream.read().replace(b"ARROW:schema", b"arrow:hidden")))
    return reader.metadata


class Ipc(Table):
    """Either Arrow format: Minari writes files, Hugging Face streams."""

    def __init__(self, stream: IO[bytes], *, is_file: bool) -> None:
        self._stream, self._open = stream, pa.ipc.open_file if is_file else pa.ipc.open_stream
        reader, is_small = self._reader([]), stream.seek(0, io.SEEK_END) < _SMALL_BYTES
        super().__init__(reader.schema, pa.Table.from_batches(_checked(reader), reader.schema) if is_small else None)

    def _reader(self, fields: list[int]) -> Any:
        """Over a new mapping of the file, of which only the pages of these fields are read and held."""
        stream = self._stream
        source = pa.BufferReader(stream.getvalue()) if isinstance(stream, io.BytesIO) else pa.memory_map(stream.name)
        return self._open(source, options=pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False))

    def _batches(self, name: str) -> Iterator[pa.Array]:
        return (batch.column(0) for batch in _checked(self._reader([self._schema.get_field_index(name)])))


def _checked(reader: Any) -> Iterator[pa.RecordBatch]:
    is_file = isinstance(reader, pa.ipc.RecordBatchFileReader)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
        batch.validate(full=True)  # first: even `nbytes` follows offsets, and they come from the file
        spend(max(batch.nbytes, batch.num_rows))
        yield batch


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
    if pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
        coded = array.dictionary_encode(null_encoding="encode")  # labels repeat, so make each string once
        return np.array(coded.dictionary.to_pylist(), object)[_to_numpy(coded.indices)]
    return array.to_numpy(zero_copy_only=False)
