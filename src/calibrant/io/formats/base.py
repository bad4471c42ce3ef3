"""Base classes shared by the file formats.

`TextReader` and `TextFileTable` read a text file, plain or compressed, as blocks of UTF-8.
`NestedTable` resolves names inside columns: a field (`scores.pos`) or an element (`probs[0]`).
"""

import codecs
import io
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, AnyStr, NamedTuple, Self

import numpy as np
import polars as pl
from charset_normalizer import from_bytes

from calibrant.exceptions import DataFileError
from calibrant.io.compression import open_decompressed
from calibrant.io.header import HeaderCandidate, find_header, match_column_names, normalize_name
from calibrant.io.table import BatchTransform, DecodingRisk, SourceFile, Table, quote_value

MAX_BLOCK_BYTES = 1 << 22
MAX_BLOCK_LINES = 1 << 16  # the per-line overhead dominates for short lines
MAX_LINE_BYTES = 1 << 24
UTF8_BOM = "\ufeff".encode()
_DETECTED_ENCODINGS = ["utf_8", "utf_16", "cp1252"]

SPARK_VECTOR_FIELDS = {"type", "size", "indices", "values"}
"""The struct fields of a Spark vector. The vector is sparse if `size` is not null."""

# Undecodable bytes round-trip unchanged, so that a copy is byte-exact.
_ERROR_HANDLER = "surrogateescape"
_ENCODING_ADVICE = (
    "pass the file's encoding, such as --encoding cp1252 (Western European Windows) or --encoding "
    "cp1250 (Central European Windows), or save the file as UTF-8"
)
# Legacy code pages agree only on ASCII, and a file does not record which one it uses.
_UNKNOWN_CODE_PAGE_RISK = DecodingRisk(
    r"[^\x00-\x7f]", f"depends on the encoding, which is not UTF-8; {_ENCODING_ADVICE}"
)
_LIST_ELEMENT_PATTERN = re.compile(r"(.+)\[(\d+|\*)\]")

FieldPath = tuple[str, ...]
"""A column name, followed by the names of the nested fields that lead to a value."""


class TextReader:
    """Decodes a file to UTF-8, and encodes it back to the same bytes.

    A byte-order mark is preserved as the first character of the text. Unless `source.encoding` is
    passed, a file that is not Unicode is read as Windows-1252. That suffices for numbers and for
    the names that the user typed, but `decoding_risk` prevents any other text from being output.
    """

    def __init__(self, source: SourceFile) -> None:
        self.source = source
        with source.path.open("rb") as file:
            head = self._read_stream(open_decompressed(file), MAX_BLOCK_BYTES)
        line_count = max(head.count(b"\n"), head.count(b"\r"), 1)
        self._block_size = min(MAX_BLOCK_BYTES, MAX_BLOCK_LINES * (len(head) // line_count + 1))
        if len(head) == MAX_BLOCK_BYTES:  # truncate at a character boundary
            head = head[
                : next((i for i in range(MAX_BLOCK_BYTES, 0, -2) if head[i - 2 : i].isascii()), 0)
            ]
        self.encoding = codecs.lookup(source.encoding or _detect_encoding(head)).name
        self.decoding_risk = (
            _UNKNOWN_CODE_PAGE_RISK if self.encoding == "cp1252" and not source.encoding else None
        )
        """The text that may be wrong, in the blocks that have been read."""
        # These codecs would consume the byte-order mark, which a copy must preserve.
        self.encoding = self.encoding.removesuffix("-sig")
        if self.encoding in ("utf-16", "utf-32"):
            is_big_endian = head.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
            self.encoding += "-be" if is_big_endian else "-le"

    def iter_blocks(self) -> Iterator[tuple[bytes, float]]:
        """Yield each UTF-8 block and the fraction of the file read, which is 1 only at the end."""
        file_size = max(self.source.path.stat().st_size, 1)
        with self.source.path.open("rb") as file:
            stream = io.TextIOWrapper(
                open_decompressed(file), self.encoding, _ERROR_HANDLER, newline=""
            )
            block = self._read_stream(stream, self._block_size)
            while next_block := self._read_stream(stream, self._block_size):
                yield self._to_utf8(block), min(file.tell() / file_size, 0.999)
                block = next_block
        yield self._to_utf8(block), 1.0

    def encode(self, block: bytes) -> bytes:
        """Convert `block` from UTF-8 to the file's encoding."""
        if self.encoding == "utf-8":
            return block
        return block.decode("utf_8", _ERROR_HANDLER).encode(self.encoding, _ERROR_HANDLER)

    def check_line_length(self, length: int, line: int) -> None:
        """Raise if `length` exceeds `MAX_LINE_BYTES`, which bounds memory use."""
        if length > MAX_LINE_BYTES:
            raise DataFileError(
                f"{self.source.name}, line {line}: the line exceeds the limit of "
                f"{MAX_LINE_BYTES >> 20} MB; check for an unclosed quote, and that the file is a "
                "table"
            )

    def check_encoding(self, data: bytes, format_offset: Callable[[int], str]) -> None:
        """Raise if `data` has text that may have been decoded wrongly.

        `format_offset` converts a byte offset in `data` to the location for the message.
        """
        if self.decoding_risk is None or data.isascii():
            return
        text = data.decode("utf_8", _ERROR_HANDLER)
        if match := re.search(rf"{self.decoding_risk.pattern}|[\udc80-\udcff]", text):
            offset = len(text[: match.start()].encode("utf_8", _ERROR_HANDLER))
            excerpt = data[offset : offset + 80].decode(errors="replace").splitlines()[0][:20]
            raise DataFileError(
                f"{format_offset(offset)}: the text from {quote_value(excerpt)} "
                f"{self.decoding_risk.reason}"
            )

    def _to_utf8(self, text: str) -> bytes:
        """Encode `text`, and record whether it has bytes that could not be decoded."""
        try:
            return text.encode()
        except UnicodeEncodeError:
            # Parsers substitute U+FFFD for such a byte.
            self.decoding_risk = self.decoding_risk or DecodingRisk(
                "\ufffd", f"is not valid in the encoding {self.encoding}; {_ENCODING_ADVICE}"
            )
            return text.encode("utf_8", _ERROR_HANDLER)

    def _read_stream(self, stream: IO[AnyStr], size: int) -> AnyStr:
        try:
            return stream.read(size)
        except UnicodeDecodeError as error:
            raise DataFileError(
                f"{self.source.name} is truncated, or is not in the encoding {self.encoding} "
                f"({error.reason}); {_ENCODING_ADVICE}"
            ) from None
        except Exception as error:  # the decompressors' errors have no narrower base class
            raise DataFileError(f"{self.source.name} is corrupt or truncated: {error}") from None


def _detect_encoding(head: bytes) -> str:
    # steps=1 and chunk_size=1 disable the natural-language heuristics, which fail on tables.
    match = from_bytes(
        head, steps=1, chunk_size=1, cp_isolation=_DETECTED_ENCODINGS, preemptive_behaviour=False
    ).best()
    return match.encoding if match else "utf_8"


class TextFileTable(Table):
    """A table in a text file. Appending columns preserves all its existing bytes."""

    text_reader: TextReader

    def get_decoding_risk(self, name: str) -> DecodingRisk | None:
        return self.text_reader.decoding_risk

    def build_error(
        self, reason: str, line: int | None = None, name: str | None = None
    ) -> DataFileError:
        return super().build_error(self._append_encoding_advice(reason), line, name)

    def _append_encoding_advice(self, message: str) -> str:
        """Name `--encoding` if it may be the cause: a multibyte character can contain "|"."""
        if (risk := self.text_reader.decoding_risk) is None or risk.reason in message:
            return message
        return f"{message}. Some of the file's text {risk.reason}"

    @abstractmethod
    def iter_blocks_with_columns(
        self, names: Sequence[str], transform: BatchTransform, include_header: bool
    ) -> Iterator[bytes]:
        """Yield the file's encoded blocks, with the columns `names` from `transform` appended."""

    def write_with_columns(
        self,
        other_tables: Iterator[Self],
        names: Sequence[str],
        transform: BatchTransform,
        file: IO[bytes],
    ) -> None:
        block = b""
        for block in self.iter_blocks_with_columns(names, transform, include_header=True):
            file.write(block)
        crlf, lf, cr = map(self.text_reader.encode, (b"\r\n", b"\n", b"\r"))
        for table in other_tables:
            # Files need exactly one line terminator between them. A CSV body starts with its
            # header's terminator, and JSON Lines starts with none.
            is_terminated = block.rstrip(b"\0").endswith((b"\n", b"\r"))
            blocks = table.iter_blocks_with_columns(names, transform, include_header=False)
            for block_index, block in enumerate(blocks):
                if block_index > 0:
                    file.write(block)
                elif terminator := next(filter(block.startswith, (crlf, lf, cr)), None):
                    file.write(block.removeprefix(terminator) if is_terminated else block)
                else:
                    file.write(block if is_terminated else lf + block)


class FieldSelector(NamedTuple):
    """The location of a requested name's values. `list_length` is None if they are scalars."""

    path: FieldPath
    list_length: int | None = None
    element_index: int = 0


class NestedTable(Table):
    """A table whose cells may contain structs and lists."""

    selectors: dict[str, FieldSelector]

    @abstractmethod
    def _get_list_length(self, path: FieldPath) -> int | None:
        """Return the length of the first list at `path`: 0 if no row has one, None for scalars."""

    def get_column_name(self, requested_name: str) -> str:
        path, list_length, element_index = self.selectors[requested_name]
        return ".".join(path) + (f"[{element_index}]" if list_length and list_length > 1 else "")

    def _resolve_selectors(
        self, available_paths: Iterable[FieldPath], names: Sequence[str]
    ) -> None:
        """Set `selectors` and `column_indices` for `names`.

        The name of a list expands to its elements, and the name of a struct to its fields.
        """
        # A column named "a.b" takes precedence over the field b of the column a.
        paths_by_name: dict[str, FieldPath] = {}
        for path in sorted(available_paths, key=len):
            paths_by_name.setdefault(".".join(path), path)
        candidate = HeaderCandidate(list(paths_by_name))
        requests = _parse_requested_names(names, candidate)
        base_names = list(dict.fromkeys(base_name for _, base_name, _ in requests))
        header = find_header([candidate], base_names, self.source.name)
        for name, duplicate_indices in header.duplicate_columns.items():
            raise self.build_duplicate_column_error(
                name, header.column_indices[name], duplicate_indices[0]
            )
        paths = {
            name: paths_by_name[candidate.cells[i]] for name, i in header.column_indices.items()
        }
        list_lengths = {name: self._get_list_length(path) for name, path in paths.items()}
        self.selectors = {}
        for name, base_name, element_index in requests:
            path, list_length = paths[base_name], list_lengths[base_name]
            if element_index is not None:
                if list_length is None or 0 < list_length <= element_index:
                    content = (
                        "no lists"
                        if list_length is None
                        else f"lists of length {list_length}, indexed from 0"
                    )
                    raise DataFileError(
                        f"{self._format_field(path)} has no element {element_index}; it contains "
                        f"{content}"
                    )
                self.selectors[name] = FieldSelector(path, list_length, element_index)
            elif list_length is None:
                field_selectors = {
                    field_name: FieldSelector(field_path)
                    for field_name, field_path in paths_by_name.items()
                    if field_path[:-1] == path
                }
                self.selectors |= field_selectors or {name: FieldSelector(path)}
            elif list_length > 1:
                self.selectors |= {
                    f"{base_name}[{i}]": FieldSelector(path, list_length, i)
                    for i in range(list_length)
                }
            else:  # no "[0]" in the name: a list of length 1 is a binary score, not class 0's
                self.selectors[name] = FieldSelector(path, list_length)
        self.has_list_lengths = 0 not in list_lengths.values()
        self.column_indices = {
            name: self.columns.index(selector.path[0]) for name, selector in self.selectors.items()
        }
        self._check_no_partial_lists()

    def _check_no_partial_lists(self) -> None:
        """Raise if several but not all elements of a list are selected.

        Otherwise a calibrator of three classes would accept the first three of four scores.
        """
        selected_counts = Counter(selector[:2] for selector in self.selectors.values())
        for (path, list_length), selected_count in selected_counts.items():
            if list_length and 1 < selected_count < list_length:
                raise DataFileError(
                    f"{self._format_field(path)} contains lists of length {list_length}, but "
                    f"{selected_count} elements are selected; expected one score per class"
                )

    def _format_field(self, path: FieldPath, line: int | None = None) -> str:
        return f"{self.format_location(line)}, column {quote_value('.'.join(path))}"

    def _select_cells(
        self, columns: Mapping[str, pl.Series], line_numbers: np.ndarray
    ) -> pl.DataFrame:
        """Apply `selectors` to `columns`, and return the values under the requested names."""
        fields = {}
        for path, length in dict.fromkeys(selector[:2] for selector in self.selectors.values()):
            field = get_nested_field(columns[path[0]], path)
            fields[path] = (
                field if length is None else self._to_lists(field, path, length, line_numbers)
            )
        return pl.DataFrame(
            {
                name: fields[path] if length is None else fields[path].list.get(i, null_on_oob=True)
                for name, (path, length, i) in self.selectors.items()
            }
        )

    def _to_lists(
        self, column: pl.Series, path: FieldPath, list_length: int, line_numbers: np.ndarray
    ) -> pl.Series:
        """Convert `column` to lists, and check that each is empty or has `list_length` values."""
        lengths = get_list_lengths(column)
        for row in ((lengths != list_length) & (lengths > 0)).arg_true().head(1):
            raise DataFileError(
                f"{self._format_field(path, line_numbers[row])}: the list has {lengths[row]} "
                f"values, but the first list has {list_length}; expected one value per class"
            )
        if column.dtype == pl.Struct:
            return self._expand_spark_vectors(column, path, list_length)
        return column.arr.to_list() if column.dtype == pl.Array else column

    def _expand_spark_vectors(
        self, vectors: pl.Series, path: FieldPath, list_length: int
    ) -> pl.Series:
        """Convert dense and sparse Spark `vectors` to dense lists."""
        values = vectors.struct.field("values")
        is_sparse = vectors.struct.field("size").is_not_null()
        if not is_sparse.any() or not list_length:
            return values
        sparse_rows = (
            vectors.struct.unnest().with_row_index().filter(values.list.len() > 0, is_sparse)
        )
        row_indices = np.repeat(
            sparse_rows["index"].to_numpy(), sparse_rows["values"].list.len().to_numpy()
        )
        matrix = np.zeros((len(vectors), list_length))
        try:
            if len(row_indices):
                indices = np.concatenate(sparse_rows["indices"].to_numpy())
                matrix[row_indices, indices] = np.concatenate(sparse_rows["values"].to_numpy())
        except IndexError, ValueError:
            raise DataFileError(
                f"{self._format_field(path)}: a sparse vector has invalid indices; expected one "
                f"index below {list_length} per value"
            ) from None
        return pl.Series(matrix).arr.to_list().zip_with(is_sparse, values.cast(pl.List(pl.Float64)))


def _parse_requested_names(
    names: Sequence[str], candidate: HeaderCandidate
) -> list[tuple[str, str, int | None]]:
    """Expand glob patterns, and split each name into `(name, base_name, element_index)`."""
    available_names = set(map(normalize_name, candidate.cells))
    requests: list[tuple[str, str, int | None]] = []
    for name in names:
        match = (
            None
            if normalize_name(name) in available_names
            else _LIST_ELEMENT_PATTERN.fullmatch(name)
        )
        if match is None or normalize_name(match[1]) not in available_names:
            requests += [(column, column, None) for column in match_column_names([candidate], name)]
        elif match[2] == "*":
            requests.append((match[1], match[1], None))
        else:
            requests.append((name, match[1], int(match[2])))
    for name, count in Counter(request[0] for request in requests).items():
        if count > 1:
            raise DataFileError(
                f"the column {quote_value(name)} is selected more than once; pass it only once"
            )
    return requests


def get_nested_field(column: pl.Series, path: FieldPath) -> pl.Series:
    """Return the field of `column` at `path`, whose first item is the column's own name."""
    for field_name in path[1:]:
        column = column.struct.field(field_name)
    return column


def get_list_lengths(column: pl.Series) -> pl.Series:
    """Return the length of each list, array or Spark vector in `column`."""
    if column.dtype == pl.Struct:
        return column.struct.field("size").fill_null(column.struct.field("values").list.len())
    return (column.arr.len() if column.dtype == pl.Array else column.list.len()).fill_null(0)
