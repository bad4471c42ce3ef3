"""The ``calibrant apply`` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from calibrant.cli.options import (
    CalibratorArgument,
    DataArgument,
    DecimalMarkOption,
    EncodingOption,
    NoHeaderOption,
    SegmentsOverrideOption,
    SheetOption,
    build_choice_option,
    build_column_list_option,
    parse_comma_separated,
)
from calibrant.cli.output import check_output_paths, is_stdout, open_output, print_metadata
from calibrant.exceptions import (
    InputWarning,
    InvalidParameterError,
    ScaleMismatchError,
    emit_warning,
)
from calibrant.numerics.progress import track_progress
from calibrant.validation.options import SCALE_OPTIONS, ScaleOption

if TYPE_CHECKING:
    import numpy as np
    import polars as pl

    from calibrant.formatting.tables import ProgressCallback
    from calibrant.io.dataset import ColumnSpec
    from calibrant.io.sources import FileSet
    from calibrant.io.table import Batch
    from calibrant.runtime.model import CalibrationModel

_MAX_SUBSAMPLE_SCORES = 2**16
# -1, -9, -99, ..., -9999999
_MISSING_VALUE_SENTINELS = [-1.0, *(1.0 - 10**digit_count for digit_count in range(1, 8))]


def apply(
    calibrator: CalibratorArgument,
    data: DataArgument,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="OUT",
            description="The file to write, in the format of its suffix. By default, standard "
            "output.",
        ),
    ] = None,
    score: Annotated[
        list[str] | None,
        build_column_list_option("The columns of scores, if not named as in the fit."),
    ] = None,
    by: SegmentsOverrideOption = None,
    suffix: Annotated[
        str, Option(description="The suffix of the new columns' names.")
    ] = "_calibrated",
    scale: Annotated[
        ScaleOption,
        build_choice_option(
            SCALE_OPTIONS, "The fitted scale, to accept scores that resemble another scale."
        ),
    ] = "auto",
    no_header: NoHeaderOption = None,
    sheet: SheetOption = None,
    decimal: DecimalMarkOption = None,
    encoding: EncodingOption = None,
) -> None:
    """Add calibrated probabilities to a table, and leave its other cells unchanged."""
    from calibrant.io.sources import find_files
    from calibrant.runtime import document
    from calibrant.runtime.model import CalibrationModel

    output = None if is_stdout(output) else output
    check_output_paths([output], [calibrator])
    model = document.load(calibrator, CalibrationModel.from_dict).with_scale_option(scale)
    # Rows are calibrated independently, so a row of totals affects no other result.
    with find_files(data, sheet, decimal, no_header, encoding, check_totals=False) as files:
        score_columns = files.expand_column_names(parse_comma_separated(score))
        _apply_to_files(files, model, score_columns, by or None, suffix, output)


def _apply_to_files(
    files: FileSet,
    model: CalibrationModel,
    score_columns: list[str],
    by: list[str] | None,
    suffix: str,
    output: Path | None,
) -> None:
    """Write `files` to `output`, with the calibrated probabilities of `score_columns` appended."""
    from calibrant.io.arrays import is_npy_file, iter_calibrated_npy_blocks
    from calibrant.io.dataset import ColumnSpec
    from calibrant.io.table import quote_value
    from calibrant.io.writer import write_tables
    from calibrant.validation.errors import format_list

    # A single table may be overwritten, because it only gains columns. Overwriting one of several
    # would duplicate the rows of the other files.
    allow_overwrite = len(files.sources) == 1 and not is_npy_file(files)
    input_paths = [source.path for source in files.sources]
    check_output_paths([] if allow_overwrite else [output], input_paths)
    if model.segments is None and by is not None:
        raise InvalidParameterError(
            "--by needs a calibrator that was fitted with --by, but this one has no segments; "
            "remove --by"
        )
    by = [] if model.segments is None else model.segments.resolve_columns(by)
    feature_names = model.features.names if model.features else []
    progress_bar = track_progress("Applying", enabled=output is not None)
    if is_npy_file(files):
        if feature_names:
            raise InvalidParameterError(
                f"the calibrator needs the feature columns {format_list(feature_names, str)}, but "
                f"{files.name} has no named columns; pass a table"
            )
        if output is None or output.suffix.lower() != ".npy":
            raise InvalidParameterError(
                f"{files.name} is an array, so the output must be a .npy file; pass -o OUT.npy"
            )
        with open_output(output) as file, progress_bar as progress:
            file.writelines(iter_calibrated_npy_blocks(files, by, model, progress))
        return
    columns = ColumnSpec(
        _resolve_score_columns(model, score_columns), [], by=by, extra_columns=feature_names
    )
    if len(columns.score) == 1:
        model = model.bind_single_column(columns.score[0])
    with open_output(output) as file, progress_bar as progress:
        transformer = _BatchTransformer(model, columns, suffix, files, progress)
        tables = files.iter_tables(columns.all_names)
        write_tables(
            tables, transformer.output_names, transformer, file, output.name if output else ""
        )
        # Each batch of sorted scores passes as a slice, and so does each of many small files.
        model.check_batch_scale(transformer.subsample)
    if transformer.unknown_segment_count:
        emit_warning(
            f"{transformer.unknown_segment_count:,} rows have a value of "
            f"{' or '.join(map(quote_value, by))} that is missing or was not in the fit; they use "
            "the curve that all segments share",
            InputWarning,
        )
    row_count, missing_count = transformer.row_count, transformer.missing_score_count
    transformer.unknown_value_counter.emit_warnings()
    if output is not None and output.is_file():
        missing_text = f"; {missing_count:,} with no score have no result" if missing_count else ""
        new_columns = format_list(transformer.output_names, str, style="count")
        print_metadata(
            [("Wrote", f"{row_count:,} rows to {output}, with {new_columns}{missing_text}")]
        )
    elif missing_count:
        emit_warning(
            f"{missing_count:,} of {row_count:,} rows have no score, and so no result", InputWarning
        )


def _resolve_score_columns(model: CalibrationModel, score_columns: list[str]) -> list[str]:
    """Return `score_columns`, or else the saved names, in the order that `model` expects."""
    from calibrant.io.header import normalize_name

    saved_names = [str(name) for name in model.column_names or ()]
    names = score_columns or saved_names
    if not names:
        raise InvalidParameterError(
            "the calibrator was fitted on unnamed scores; pass their columns with --score"
        )
    if len(names) != model.column_count and not (model.map.is_binary and len(names) <= 2):
        raise InvalidParameterError(
            f"--score has {len(names)} columns, but the calibrator expects {model.column_count}"
        )
    # As in the Python API, the columns of the fit are matched by name, in any order.
    has_saved_names = sorted(map(normalize_name, names)) == sorted(map(normalize_name, saved_names))
    return saved_names if has_saved_names else model.sort_columns_by_class(names)


class _BatchTransformer:
    """A callable that calibrates batches, and accumulates row counts and a subsample."""

    def __init__(
        self,
        model: CalibrationModel,
        columns: ColumnSpec,
        suffix: str,
        files: FileSet,
        progress: ProgressCallback,
    ) -> None:
        import numpy as np

        from calibrant.validation.features import UnknownValueCounter

        self._model, self._columns, self._files, self._progress = model, columns, files, progress
        self.output_names = [name + suffix for name in columns.score]
        self.row_count = self.missing_score_count = self.unknown_segment_count = 0
        self.unknown_value_counter = UnknownValueCounter()
        self.subsample, self._subsample_step = np.empty((0, len(columns.score))), 1

    def __call__(self, batch: Batch) -> pl.DataFrame:
        """Return the calibrated columns of `batch`, with nulls in rows that lack a score."""
        import numpy as np
        import polars as pl

        from calibrant.io.cells import read_score_columns
        from calibrant.io.loader import mark_complete_rows

        scores = read_score_columns(
            batch, self._columns.score, self._model.score_schema.has_percent_units
        )
        self._check_no_sentinels(batch, scores)
        is_complete = mark_complete_rows(scores)
        x = scores.filter(is_complete).to_numpy()
        p = np.full(scores.shape, np.nan, x.dtype, order="F")
        if len(x):
            row_selector = slice(None) if len(x) == len(p) else is_complete.to_numpy()
            p[row_selector] = self._transform_scores(x, batch.filter_rows(is_complete))
        self.row_count += len(p)
        self.missing_score_count += len(p) - len(x)
        self._progress(self._files.get_progress(batch))
        return pl.DataFrame(dict(zip(self.output_names, p.T, strict=True)), nan_to_null=True)

    def _check_no_sentinels(self, batch: Batch, scores: pl.DataFrame) -> None:
        """Check `scores` for missing-value sentinels, if the model has format version 1.

        That format saves no score distribution, but it inferred the scale "score" only if no
        fitted score was negative.
        """
        model = self._model
        if (
            model.score_schema.distribution is None
            and model.scale.is_ranking_only
            and model.score_schema.is_scale_inferred
        ):
            reason = (
                "is probably a missing-value code, since no score in the fit was negative; leave "
                "the cell empty"
            )
            for column in scores:
                batch.raise_if_invalid(column.is_in(_MISSING_VALUE_SENTINELS), reason)

    def _transform_scores(self, x: np.ndarray, batch: Batch) -> np.ndarray:
        """Calibrate the scores `x`, with the segments or the features of the rows in `batch`."""
        import polars as pl

        from calibrant.io.dataset import locate_row_errors
        from calibrant.io.features import encode_batch_features
        from calibrant.io.labels import build_crossed_column, read_categorical_cells
        from calibrant.runtime.model import apply_map

        model, by, codes = self._model, self._columns.by, None
        if model.segments is not None:
            segment_table = pl.DataFrame([read_categorical_cells(batch, name) for name in by])
            codes = model.segments.encode(build_crossed_column(segment_table, by))
            self.unknown_segment_count += int((codes == len(model.segments)).sum())
        elif model.features is not None:
            codes = encode_batch_features(batch, model.features, self.unknown_value_counter)
        with locate_row_errors([batch], self._columns):
            x = model.read_scores(x)
            p = apply_map(model.map, x, codes, model.score_schema)
        try:
            model.check_batch_scale(x)
        except ScaleMismatchError as error:
            raise ScaleMismatchError(f"{batch.table.source.name}: {error}") from None
        self._extend_subsample(x)
        return p

    def _extend_subsample(self, x: np.ndarray) -> None:
        """Add evenly spaced rows of the batch `x` to `subsample`, whose size stays bounded."""
        import numpy as np

        self.subsample = np.concatenate([self.subsample, x[:: self._subsample_step]])
        while self.subsample.size > max(_MAX_SUBSAMPLE_SCORES, 32 * x.shape[1]):
            self.subsample, self._subsample_step = self.subsample[::2], 2 * self._subsample_step
