"""Resolving paths, directories, glob patterns and standard input to files, and opening them."""

import glob
import hashlib
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from calibrant.exceptions import DataFileError
from calibrant.io.formats import FORMATS, detect_file_format
from calibrant.io.header import is_glob_pattern
from calibrant.io.table import Batch, SourceFile, Table, quote_value

_MAX_INDIVIDUAL_HASHES = 10  # a report has one combined hash for more files than this


@dataclass(frozen=True)
class FileSet:
    """Files that are read as one table."""

    sources: Sequence[SourceFile]

    @property
    def name(self) -> str:
        """The name for messages: the first file's, and the count of the other files."""
        other_count = len(self.sources) - 1
        noun = "files" if other_count > 1 else "file"
        return self.sources[0].name + (f" and {other_count:,} more {noun}" if other_count else "")

    def expand_column_names(self, names: Sequence[str]) -> list[str]:
        """Expand each glob pattern in `names` to its matches, and each list to its elements."""
        is_flat = self._first_format_key in ("csv", "xlsx")
        needs_expansion = not is_flat or any(map(is_glob_pattern, names))
        if not needs_expansion or self._first_format_key == "npy" or not names:
            return list(names)
        # Spark writes empty part files, from which the list lengths cannot be inferred.
        tables = (self._open_table(source, names) for source in self.sources)
        if (table := next((table for table in tables if table.has_list_lengths), None)) is None:
            return list(names)
        for name in table.column_indices:  # the names are output, and saved in a calibrator
            risk = table.get_decoding_risk(name)
            if risk and name not in names and re.search(risk.pattern, name):
                raise table.build_error(f"the column name {quote_value(name)} {risk.reason}")
        return list(table.column_indices)

    def iter_tables(self, names: Sequence[str]) -> Iterator[Table]:
        """Yield each file, opened for `names`, each of which must denote a single column."""
        for source in self.sources:
            table = self._open_table(source, names)
            for name in (name for name in names if name not in table.column_indices):
                example = next((key for key in table.column_indices if key not in names), name)
                raise table.build_error(
                    f"{quote_value(name)} expands to columns such as {quote_value(example)}, but a "
                    "single column is expected; pass the name of one"
                )
            table.decimal = source.decimal or table.decimal
            yield table

    def get_progress(self, batch: Batch) -> float:
        """Return the fraction of all the files that has been read, up to the end of `batch`."""
        return (batch.table.source.index + batch.progress) / len(self.sources)

    @cached_property
    def _first_format_key(self) -> str:
        return detect_file_format(self.sources[0])  # cached, because it detects the encoding

    def _open_table(self, source: SourceFile, names: Sequence[str]) -> Table:
        key = self._first_format_key if source is self.sources[0] else detect_file_format(source)
        if (reader := FORMATS[key].reader) is None:
            raise DataFileError(
                f"{source.name} is an array without named columns; pass it as the only data file"
            )
        return reader(source, names)


@contextmanager
def find_files(
    arguments: Sequence[str],
    sheet: str | None = None,
    decimal: str | None = None,
    no_header: bool | None = None,
    encoding: str | None = None,
    check_totals: bool = True,
) -> Iterator[FileSet]:
    """Resolve `arguments`: paths, directories, glob patterns, or `-` for standard input.

    A pipe is copied to a temporary file, so that every source can be read more than once. The other
    parameters set the fields of `SourceFile`.
    """
    with ExitStack() as stack:
        sources = []
        for argument in arguments:
            path = Path(argument)
            if argument != "-" and (path.is_file() or path.is_dir() or not path.exists()):
                sources += _expand_argument(argument)
                continue
            copy_path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "input"
            pipe = sys.stdin.buffer if argument == "-" else stack.enter_context(path.open("rb"))
            with copy_path.open("wb") as file:
                shutil.copyfileobj(pipe, file)
            sources.append(SourceFile(copy_path, "standard input" if argument == "-" else argument))
        if len(arguments) > 1 or not Path(arguments[0]).is_file():
            _check_not_versioned_table(sources)
        # Patterns may overlap, and the rows of a repeated file would be counted twice.
        unique_sources = {source.path.resolve(): source for source in sources}.values()
        yield FileSet(
            [
                replace(
                    source,
                    index=i,
                    sheet=sheet,
                    decimal=decimal,
                    has_header=None if no_header is None else not no_header,
                    encoding=encoding,
                    check_totals=check_totals,
                )
                for i, source in enumerate(unique_sources)
            ]
        )


def _expand_argument(argument: str) -> list[SourceFile]:
    """Return the files that `argument`, a path or a glob pattern, denotes."""
    argument_path = Path(argument)
    matches = [argument] if argument_path.exists() else sorted(glob.glob(argument, recursive=True))
    paths = dict.fromkeys(
        path
        for match in map(Path, matches)
        for path in (_list_data_files(match) if match.is_dir() else [match])
    )
    if not paths:
        raise DataFileError(
            f"{argument}: " + ("the directory is empty" if matches else "no such file")
        )
    return [
        SourceFile(
            path,
            str(path),
            _parse_partition(path, argument_path),
            is_explicit_path=path == argument_path,
        )
        for path in paths
    ]


def _list_data_files(directory: Path) -> list[Path]:
    """List the files under `directory`, except hidden ones such as Spark's _SUCCESS and .crc."""
    return [
        path
        for path in sorted(directory.rglob("*"))
        if path.is_file()
        and not any(part.startswith((".", "_")) for part in path.relative_to(directory).parts)
    ]


def _parse_partition(path: Path, argument_path: Path) -> dict[str, str]:
    """Parse the `key=value` directories of `path` that are not literally in `argument_path`."""
    parts = (part for part in path.parent.parts if "=" in part and part not in argument_path.parts)
    return {key: unquote(value) for key, value in (part.split("=", 1) for part in parts)}


def _check_not_versioned_table(sources: Sequence[SourceFile]) -> None:
    """Raise for a Delta or Iceberg table, whose log alone identifies the current data files."""
    parents = {
        source.path.parent
        for source in sources
        if source.path.suffix in (".parquet", ".avro", ".orc")
    }
    ancestors = {
        path for parent in map(Path.resolve, parents) for path in (parent, *parent.parents)
    }
    for directory in sorted(ancestors):
        if (directory / "_delta_log").is_dir():
            description, reader = f"{directory} is a Delta", "polars.scan_delta(...)"
        elif directory.name == "data" and any(directory.parent.glob("metadata/*.metadata.json*")):
            description, reader = f"{directory.parent} is an Iceberg", "polars.scan_iceberg(...)"
        else:
            continue
        raise DataFileError(
            f"{description} table, whose files also contain deleted rows; export its current rows "
            f"with {reader}.sink_parquet('rows.parquet'), and pass that file"
        )


def compute_file_hashes(sources: Sequence[SourceFile]) -> list[tuple[str, str]]:
    """Return report metadata with each file's SHA-256, or one combined digest for many files.

    The digests can be verified with the sha256sum command.
    """
    digests = []
    for source in sources:
        with source.path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    if len(sources) <= _MAX_INDIVIDUAL_HASHES:
        return [
            ("SHA-256", f"{digest} ({source.name})")
            for digest, source in zip(digests, sources, strict=True)
        ]
    listing = "".join(f"{digest}\n" for digest in sorted(digests))
    digest = hashlib.sha256(listing.encode()).hexdigest()
    return [("SHA-256", f"{digest} (of the {len(sources):,} files' own, sorted, one a line)")]
