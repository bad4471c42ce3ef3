"""Fixtures that write temporary data files, load them and append a column to them."""

import io

import polars as pl
import pytest

from calibrant.io import writer
from calibrant.io.cells import read_numeric_column
from calibrant.io.dataset import ColumnSpec
from calibrant.io.formats import base, parquet
from calibrant.io.loader import load_dataset
from calibrant.io.sources import find_files


class Workspace:
    """A directory of data files. The default score and label columns are `p` and `y`."""

    def __init__(self, directory):
        self.directory = directory

    def save(self, content, name="data.csv"):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def read(
        self,
        content,
        score=("p",),
        label=("y",),
        sheet=None,
        decimal=None,
        max_rows=None,
        **columns,
    ):
        with find_files([self._resolve_path(content)], sheet, decimal) as files:
            return load_dataset(files, ColumnSpec(score, label, **columns), max_rows=max_rows)

    def read_rows(self, content, **options):
        dataset = self.read(content, **options)
        return list(zip(dataset.scores["p"], dataset.y.tolist(), strict=True))

    def append_half_column(self, content, output_name="", name="half"):
        """Return the bytes of the file with an appended column `name`, equal to ``p / 2``."""
        buffer = io.BytesIO()
        with find_files([self._resolve_path(content)]) as files:
            writer.write_tables(
                files.iter_tables(["p"]),
                [name],
                lambda batch: pl.DataFrame({name: read_numeric_column(batch, "p") / 2}),
                buffer,
                output_name,
            )
        return buffer.getvalue()

    def _resolve_path(self, content):
        return str(self.save(content) if isinstance(content, str | bytes) else content)


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture
def small_blocks(monkeypatch):
    """Reduce the block and batch sizes, so that small files are read in multiple batches."""
    monkeypatch.setattr(base, "MAX_BLOCK_BYTES", 64)
    monkeypatch.setattr(parquet, "MAX_BATCH_CELLS", 64)
