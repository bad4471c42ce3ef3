"""``fit`` and ``check`` for multilabel data, in which each score column has a binary label."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calibrant.cli.evaluation import (
    build_fitter,
    build_method,
    check_probability_scale,
    describe_log_loss_change,
)
from calibrant.cli.output import escape_unprintable
from calibrant.comparison.cross_validation import CrossValidationFolds, CrossValidationResult
from calibrant.diagnosis.analysis import (
    DiagnosisOptions,
    assign_adjusted_p_values,
    compute_diagnosis,
)
from calibrant.diagnosis.result import Diagnosis
from calibrant.exceptions import InvalidParameterError
from calibrant.formatting.dropped_rows import format_dropped_row_sentences
from calibrant.formatting.tables import TextTable, render_text
from calibrant.formatting.values import format_percent
from calibrant.io.dataset import Dataset
from calibrant.methods.wrappers import fit_per_label
from calibrant.numerics.progress import track_progress
from calibrant.runtime.model import CalibrationModel


def check_multilabel_options(
    dataset: Dataset, report_path: Path | None, by: list[str] | None = None
) -> None:
    """Check that neither ``--report`` nor ``--by`` is passed for the multilabel `dataset`."""
    if report_path or by:
        option = "--report" if report_path else "--by"
        raise InvalidParameterError(
            f"{option} needs one outcome per row, but {dataset.name} is multilabel; remove "
            f"{option}, or pass one --score and its --label"
        )


def fit_and_evaluate_multilabel(dataset: Dataset, method_name: str) -> tuple[CalibrationModel, str]:
    """Fit one map per label, and describe their mean cross-validated log loss."""
    columns = dataset.to_label_columns()
    model = fit_per_label(build_method(method_name, dataset.input_options), columns)
    fitter = build_fitter(
        method_name, dataset.input_options._replace(scale=columns.score_schema.scale.name)
    )
    losses_before, losses_after, change_counts = [], [], Counter[str]()
    for sample in dataset.to_label_columns().samples:
        if sample is not None and sample.get_single_class() is None:
            cv_result = CrossValidationResult.from_folds(
                method_name, fitter, CrossValidationFolds.from_sample(sample)
            )
            losses_after.append(cv_result.log_loss_after)
            if cv_result.log_loss_before is not None:
                losses_before.append(cv_result.log_loss_before)
                change_counts[describe_log_loss_change(cv_result)] += 1
    text = (
        f"{np.mean(losses_after):#.4g} after, the mean of {len(losses_after):,} labels, "
        "cross-validated"
    )
    if not losses_before:
        return model, f"{text}; plain scores have none before"
    changes = (f"{change} for {count:,}" for change, count in sorted(change_counts.items()))
    return model, f"{np.mean(losses_before):#.4g} before, {text}: {', '.join(changes)}"


@dataclass(frozen=True)
class MultilabelDiagnosis:
    """One diagnosis per label, with p-values adjusted across the labels by Holm's method."""

    diagnoses: list[Diagnosis]

    @classmethod
    def from_dataset(cls, dataset: Dataset, options: DiagnosisOptions) -> MultilabelDiagnosis:
        """Diagnose each label of `dataset` that has a sample."""
        columns, diagnoses = dataset.to_label_columns(), {}
        check_probability_scale(columns.scale)
        with track_progress("Checking") as progress:
            for label, sample in zip(columns.labels, columns.samples, strict=True):
                if sample is not None:
                    diagnoses[label] = compute_diagnosis(sample.to_probabilities(), options)
                progress(len(diagnoses) / len(columns.labels))
        return cls(assign_adjusted_p_values(list(diagnoses.values()), list(diagnoses)))

    @property
    def status(self) -> str:
        """The labels' common status. If they differ, "partly off" or "too little data"."""
        statuses = {diagnosis.status for diagnosis in self.diagnoses}
        if len(statuses) == 1:
            return statuses.pop()
        return "partly off" if statuses & {"off", "partly off"} else "too little data"

    @property
    def verdict(self) -> str:
        """The status as a sentence, followed by any dropped rows."""
        sentences = format_dropped_row_sentences(self.diagnoses[0].dropped_rows)
        return " ".join([f"Over all labels: {self.status}.", *sentences])

    def to_dict(self) -> dict[str, object]:
        """Convert to the ``--json`` format."""
        labels = [diagnosis.to_dict() | {"name": diagnosis.name} for diagnosis in self.diagnoses]
        return {
            "status": self.status,
            "verdict": self.verdict,
            "dropped_rows": dict(self.diagnoses[0].dropped_rows),
            "labels": labels,
        }

    def __str__(self) -> str:
        header = ["Label", "Verdict", "Predicted", "Observed", "Gap (ICI, 95%)", "ECE", "p"]
        rows = [row for diagnosis in self.diagnoses for row in _format_table_rows(diagnosis)]
        note = "p is adjusted for the number of labels. --json has every figure of each."
        return render_text([self.verdict], [TextTable(header, rows, note)])


def _format_table_rows(diagnosis: Diagnosis, indent: str = "") -> list[list[str]]:
    """Format the table row of `diagnosis`, followed by indented rows for its segments."""
    ici = diagnosis.ici
    rows = [
        [
            indent + escape_unprintable(diagnosis.name),
            diagnosis.status,
            format_percent(diagnosis.predicted),
            format_percent(diagnosis.observed),
            f"{ici.value:.3f} ({ici.low:.3f} to {ici.high:.3f})",
            f"{diagnosis.ece:.3f}",
            f"{diagnosis.adjusted_p_value:.2g}",
        ]
    ]
    for segment in diagnosis.segments:
        rows += _format_table_rows(segment, "  ")
    return rows
