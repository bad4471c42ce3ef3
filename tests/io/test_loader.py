"""Tests of loading labels, weights and segments, and of subsampling large files."""

import numpy as np
import pytest
from scipy import stats

from calibrant.exceptions import DataFileError, RowError
from calibrant.validation.segments import split_rows_by_segment


def load_labels(workspace, cells, column_count=1, **options):
    names = [f"p{i}" for i in range(column_count)]
    rows = [",".join([*names, "y"])] + ["0.5," * column_count + cell for cell in cells]
    return workspace.read("\n".join(rows), score=names, **options)


@pytest.mark.parametrize(
    ("cells", "column_count", "expected"),
    [
        (["ok", "OK ", "ok", "Fraud"], 1, ["ok", "ok", "ok", "fraud"]),
        (["cat", "Dog", "Dog", "dog"], 2, ["cat", "dog", "dog", "dog"]),
        (["No", "Perhaps"], 2, ["No", "Perhaps"]),
        (["0", "0", "0", "fraud"], 1, ["0", "0", "0", "fraud"]),
        (["Yes", "no", "NO"], 2, ["yes", "no", "no"]),
        (["none", "mild", "NA", "severe"], 3, ["none", "mild", "severe"]),
        (["1", "2", "2", "3+"], 3, ["1", "2", "2", "3+"]),
        (["1", "2.0", "10"], 3, [1, 2, 10]),
        (["a", "A", "b"], 3, ["a", "A", "b"]),
        (["caf\u00e9", "cafe\u0301", "tea"], 2, ["café", "café", "tea"]),
        (["-", "+", "+"], 1, ["-", "+", "+"]),
    ],
)
def test_labels_are_normalized_per_class(workspace, cells, column_count, expected):
    assert load_labels(workspace, cells, column_count).y.tolist() == expected


@pytest.mark.parametrize(
    ("cells", "pos_label", "expected"),
    [(["Fraud", "ok"], "fraud", "Fraud"), (["1", "2"], "1.0", 1), (["Y", "N"], "no", 0)],
)
def test_pos_label_is_normalized_like_file_labels(workspace, cells, pos_label, expected):
    assert load_labels(workspace, cells, pos_label=pos_label).pos_label == expected


def test_soft_label_in_later_block_is_not_truncated(workspace, small_blocks):
    dataset = load_labels(workspace, ["NA"] * 30 + ["0", "1"] * 50 + ["0.5"])
    assert dataset.y[-3:].tolist() == [0, 1, 0.5]


def test_weights_and_segments_are_loaded(workspace):
    content = "p,y,w,g\n0.1,0,2.5, NA\nNA,1,,x\n0.2,1,1,\n"
    dataset = workspace.read(content, weight="w", by=["g"])
    assert (dataset.sample_weight.tolist(), list(split_rows_by_segment(dataset.segments))) == (
        [2.5, 1],
        ["NA", None],
    )
    with pytest.raises(DataFileError, match="line 5, column 'w'"):
        workspace.read(content + "0.3,1,,x\n", weight="w")


def test_row_error_is_mapped_to_file_line(workspace, small_blocks):
    dataset = workspace.read("Title\nP,y\n" + "0.5,1\nNA,1\n\n" * 40)
    with (
        pytest.raises(DataFileError, match="line 93, column 'P': invalid value"),
        dataset.locate_row_errors(),
    ):
        raise RowError("scores", 30, None, "invalid value")


def test_large_file_subsample_is_uniform_and_deterministic(workspace):
    for file_index in range(10):
        rows = (f"{i},0,{i % 2}\n" for i in range(file_index * 3000, (file_index + 1) * 3000))
        workspace.save("p,q,y\n" + "".join(rows), f"parts/{file_index}.csv")
    dataset, reloaded_dataset = (
        workspace.read(workspace.directory / "parts", score=["p", "q"], max_rows=2000)
        for _ in range(2)
    )
    scores = dataset.scores["p"].to_numpy()
    assert dataset.dropped_rows == {"not_sampled": 30_000 - len(scores)}
    assert dataset.row_count == 30_000
    assert 1000 < len(scores) <= 2000
    assert stats.kstest(scores, "uniform", (0, 30_000)).pvalue > 0.01
    np.testing.assert_array_equal(scores % 2, dataset.y)
    assert reloaded_dataset.scores.equals(dataset.scores)
