"""NumPy's `.npz` format: a 1-D array is a column, and a 2-D array is a column of lists."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO, Self

import numpy as np
import polars as pl

from calibrant.exceptions import DataFileError, ExportWarning, emit_warning
from calibrant.io.formats.base import FieldPath, NestedTable
from calibrant.io.table import (
    MAX_BATCH_CELLS,
    ArrowTable,
    Batch,
    BatchTransform,
    SourceFile,
    quote_value,
)


class NpzTable(NestedTable):
    """An `.npz` archive. The requested arrays are loaded into memory. Rows are numbered from 0."""

    location_unit = "row"
    lossless_formats = ("npz",)

    def __init__(self, source: SourceFile, names: Sequence[str]) -> None:
        super().__init__(source)
        try:
            with zipfile.ZipFile(source.path) as archive:
                self.columns = [name.removesuffix(".npy") for name in archive.namelist()]
        except zipfile.BadZipFile as error:
            raise DataFileError(f"{source.name} is corrupt or truncated: {error}") from None
        self._arrays: dict[str, np.ndarray] = {}
        self._resolve_selectors([(name,) for name in self.columns], names)
        self._row_count = max(map(len, self._arrays.values()))
        if any(len(array) < self._row_count for array in self._arrays.values()):
            lengths = ", ".join(
                f"{quote_value(name)} has {len(array):,}" for name, array in self._arrays.items()
            )
            raise self.build_error(f"the arrays must have the same number of rows, but {lengths}")

    def iter_batches(self) -> Iterator[Batch]:
        batch_size = max(MAX_BATCH_CELLS // len(self.selectors), 1)
        for start in range(0, max(self._row_count, 1), batch_size):
            row_indices = np.arange(start, min(start + batch_size, self._row_count))
            cells = {}
            for name, (path, list_length, element_index) in self.selectors.items():
                block = self._arrays[path[0]][start : start + batch_size]
                cells[name] = block if list_length is None else block[:, element_index]
            yield Batch(self, pl.DataFrame(cells), row_indices, start / max(self._row_count, 1))

    def iter_full_batches(self) -> Iterator[tuple[Batch, ArrowTable]]:
        columns = {}
        for name in self.columns:
            array = None
            with suppress(DataFileError):
                array = self._get_array(name)
            if array is None or len(array) != self._row_count:
                emit_warning(
                    f"the array {quote_value(name)} is not a column of {self._row_count:,} rows "
                    "and is omitted; use -o OUT.npz to keep it",
                    ExportWarning,
                )
            elif array.ndim == 1:
                columns[name] = array
            else:
                columns |= {f"{name}[{i}]": column for i, column in enumerate(array.T)}
        frame = pl.DataFrame(columns)
        return ((batch, frame[batch.line_numbers].to_arrow()) for batch in self.iter_batches())

    def write_with_columns(
        self,
        other_tables: Iterator[Self],
        names: Sequence[str],
        transform: BatchTransform,
        file: IO[bytes],
    ) -> None:
        for table in other_tables:
            raise table.build_error(".npz files cannot be concatenated; apply to each separately")
        new_columns = pl.concat(map(transform, self.iter_batches()))
        with zipfile.ZipFile(self.source.path) as archive, zipfile.ZipFile(file, "w") as output:
            for member in archive.infolist():
                output.writestr(member, archive.read(member))
            for column in new_columns:
                with output.open(f"{column.name}.npy", "w", force_zip64=True) as member_file:
                    np.save(member_file, column.to_numpy())

    def _get_list_length(self, path: FieldPath) -> int | None:
        array = self._get_array(path[0])
        return array.shape[1] if array.ndim == 2 else None

    def _get_array(self, name: str) -> np.ndarray:
        if name not in self._arrays:
            self._arrays[name] = self._load_array(name)
        return self._arrays[name]

    def _load_array(self, name: str) -> np.ndarray:
        location = f"{self.source.name}, array {quote_value(name)}"
        try:
            with np.load(self.source.path, allow_pickle=False) as archive:
                array = np.asarray(archive[name])
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            if "pickle" in str(error):
                raise DataFileError(
                    f"{location} contains Python objects, which are never unpickled; save it with "
                    "astype(float) or astype(str)"
                ) from None
            raise DataFileError(f"{location} is corrupt or truncated: {error}") from None
        if array.ndim not in (1, 2) or 0 in array.shape[1:] or array.dtype.kind not in "biufUSM":
            raise DataFileError(
                f"{location} has dtype {array.dtype} and shape {array.shape}; expected a 1-D or "
                "2-D array of numbers or strings, with one row per observation"
            )
        # Polars needs str instead of bytes and native byte order, and supports fewer float types
        # and time units than NumPy.
        if array.dtype.kind == "S":
            try:
                return np.char.decode(array, self.source.encoding or "utf-8")
            except UnicodeDecodeError as error:
                raise DataFileError(
                    f"{location} has bytes that are not valid in the encoding {error.encoding}; "
                    "pass their encoding with --encoding"
                ) from None
        if array.dtype.kind == "f":
            return array.astype(np.float32 if array.itemsize <= 4 else np.float64, copy=False)
        if array.dtype.kind == "M" and np.datetime_data(array.dtype)[0] not in ("D", "ns"):
            return array.astype("datetime64[us]")
        return array.astype(array.dtype.newbyteorder("="), copy=False)
