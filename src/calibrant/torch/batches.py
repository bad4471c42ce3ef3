"""Run a model over held-out batches, and collect the logits and labels for fitting."""

from collections.abc import Iterable, Sized

import torch
from torch import Tensor

from calibrant.exceptions import InvalidInputError
from calibrant.torch.language_models import compute_aligned_logits, find_generative_model
from calibrant.torch.model_io import Model, set_eval_mode, split_batch, to_device
from calibrant.torch.shapes import (
    ClassAxis,
    LogitReservoir,
    flatten_to_rows,
    infer_class_axis_from_labels,
)


def to_batches(data: object, labels: object, progress: bool) -> Iterable[object]:
    """Convert the arguments of `Scaler.fit` to batches. With `labels`, `data` is a single batch."""
    if isinstance(labels, bool):  # fit(dataloader, False) passes `progress` in second position
        return to_batches(data, None, labels)
    if labels is not None:
        return [(data, labels)]
    if not isinstance(data, Iterable) or isinstance(data, Tensor):
        raise InvalidInputError(
            f"labels is None, and dataloader is a {type(data).__name__} instead of an iterable of "
            "batches; pass inputs and labels, or batches of both"
        )
    return _track_batches(data) if progress else data


def collect_logits(
    model: Model | None,
    batches: Iterable[object],
    device: torch.device,
    reservoir: LogitReservoir,
    axis: ClassAxis,
    ignore_index: int,
    outputs: list[Tensor] | None = None,
) -> ClassAxis:
    """Add the labeled rows to `reservoir` and all logits to `outputs`. Return the class axis."""
    generative_model = find_generative_model(model)
    with set_eval_mode(model):
        for batch in batches:
            inputs, labels = split_batch(batch)
            logits, labels, is_token_level = compute_aligned_logits(
                model,
                generative_model,
                tuple(to_device(value, device) for value in inputs),
                labels.to(device),
                ignore_index,
            )
            if axis == "auto" and logits.ndim > 2:
                axis = -1 if is_token_level else infer_class_axis_from_labels(logits, labels)
            z, y = flatten_to_rows(logits, labels, -1 if axis == "auto" else axis)
            signed_y = y if y.is_floating_point() else y.long()  # in uint8, −100 wraps to 156
            reservoir.add(z, y, (signed_y != ignore_index).any(dim=1).nonzero()[:, 0])
            if outputs is not None:
                outputs.append(logits.clone())  # the model may reuse its output buffer
    return axis


def _track_batches(batches: Iterable[object]) -> Iterable[object]:
    """Wrap `batches` in a progress bar, if running in a terminal or a notebook."""
    from rich.console import Console
    from rich.progress import track

    try:
        batch_count = len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # DataLoader.__len__ raises for an IterableDataset without a length
        batch_count = None
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        return batches
    return track(
        iter(batches), "Collecting logits", total=batch_count, console=console, transient=True
    )
