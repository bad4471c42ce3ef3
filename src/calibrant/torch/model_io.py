"""Call a model on a batch, for each supported structure of inputs and outputs."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from calibrant.exceptions import InvalidInputError
from calibrant.validation.errors import format_list

LABEL_KEYS = ("labels", "label", "targets", "target", "y")

type Model = Callable[..., object]
"""A `torch.nn.Module`, or any other callable that returns logits."""


def split_batch(batch: object) -> tuple[tuple[object, ...], Tensor]:
    """Split `batch` into inputs and labels: a tuple's last item, or a key in `LABEL_KEYS`."""
    fields: tuple[str, ...] = getattr(batch, "_fields", ())
    if hasattr(batch, "_asdict") and set(fields) & set(LABEL_KEYS) and fields[-1] not in LABEL_KEYS:
        batch = batch._asdict()  # a NamedTuple whose labels are not its last field
    if isinstance(batch, Mapping):
        for key in LABEL_KEYS:
            if key in batch:
                inputs = {name: value for name, value in batch.items() if name not in LABEL_KEYS}
                return (inputs,), to_label_tensor(batch[key])
        raise InvalidInputError(
            f"dataloader yields batches with keys {format_list(list(batch))} but no labels; store "
            f"the labels under one of {format_list(LABEL_KEYS)}"
        )
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise InvalidInputError(
            f"dataloader yields a {type(batch).__name__} without labels; expected batches of "
            "(inputs, labels), or dicts with a 'labels' key"
        )
    return tuple(batch[:-1]), to_label_tensor(batch[-1])


def to_label_tensor(labels: object) -> Tensor:
    """Convert `labels` to a tensor, without a copy if possible."""
    try:
        return torch.as_tensor(labels)
    except TypeError, ValueError, RuntimeError:
        raise InvalidInputError(
            f"labels is a {type(labels).__name__} that cannot be converted to a tensor; pass class "
            "indices or class probabilities"
        ) from None


def to_device(data: object, device: torch.device) -> object:
    """Move every tensor in nested mappings, tuples and lists to `device`."""
    if isinstance(data, Mapping):
        return {key: to_device(value, device) for key, value in data.items()}
    if hasattr(data, "to"):
        return data.to(device)
    if isinstance(data, tuple) and hasattr(data, "_make"):
        return data._make(to_device(value, device) for value in data)
    if type(data) is tuple or type(data) is list:
        return type(data)(to_device(value, device) for value in data)
    return data


def compute_model_logits(
    model: Model | None, inputs: tuple[object, ...], decoder_labels: Tensor | None = None
) -> Tensor:
    """Extract the logits from the output of `model`, or from the first input if `model` is None.

    `decoder_labels` is passed as ``labels`` to a model that derives its decoder input from it.
    """
    label_kwargs = {} if decoder_labels is None else {"labels": decoder_labels}
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        batch = {key: value for key, value in inputs[0].items() if key not in LABEL_KEYS}
        output = _run_on_dict(model, batch, label_kwargs)
    elif model is None:
        output = inputs[0]
    else:
        output = model(*inputs, **(_filter_kwargs(model, label_kwargs) if label_kwargs else {}))
    if isinstance(output, Mapping):  # torchvision's segmentation models use the key "out"
        output = output.get("logits", output.get("out", output))
    elif hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, (tuple, list)):  # torch.compile cannot trace a union type
        has_loss = len(output) > 1 and isinstance(output[0], Tensor) and output[0].ndim == 0
        output = output[1 if has_loss else 0]
    if isinstance(output, np.ndarray):
        output = torch.tensor(output)
    if not isinstance(output, Tensor) or output.ndim == 0:
        source = "model is None, and the input" if model is None else "the model's output"
        raise InvalidInputError(
            f"{source} is a {type(output).__name__}; expected a tensor of logits, an object or "
            "dict with `logits`, or a tuple that starts with the logits"
        )
    return output


def _run_on_dict(
    model: Model | None, batch: dict[str, object], label_kwargs: dict[str, Tensor]
) -> object:
    """Pass `batch` as keywords if `model` accepts any, else as its only tensor or as a dict."""
    tensors = [value for value in batch.values() if isinstance(value, Tensor)]
    argument = tensors[0] if len(tensors) == 1 else batch
    if model is None:
        return argument
    if kwargs := _filter_kwargs(model, batch):
        return model(**kwargs, **_filter_kwargs(model, label_kwargs))
    if kwargs := _filter_kwargs(model, label_kwargs):
        return model(argument, **kwargs)
    return model(batch | label_kwargs if label_kwargs else argument)


def _filter_kwargs(model: Model, batch: Mapping[str, object]) -> dict[str, object]:
    """Select the entries that are parameters of `model`, and all tensors if it takes **kwargs."""
    parameters = _get_parameters(model)
    has_var_keyword = any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
    )
    return {
        key: value
        for key, value in batch.items()
        if key in parameters or (has_var_keyword and isinstance(value, Tensor))
    }


def _get_parameters(model: Model) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of ``model.forward``, unwrapping wrappers that only delegate."""
    if hasattr(model, "_orig_mod"):  # torch.compile
        return _get_parameters(model._orig_mod)
    parameters = inspect.signature(getattr(model, "forward", model)).parameters
    is_variadic = all(
        parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        for parameter in parameters.values()
    )
    module = getattr(model, "module", None)  # DataParallel, DDP and FSDP
    return _get_parameters(module) if is_variadic and isinstance(module, nn.Module) else parameters


def supports_labels_argument(model: Model, inputs: tuple[object, ...]) -> bool:
    """Return whether `compute_model_logits` can pass labels to `model`, by keyword or in a dict."""
    receives_dict = (
        len(inputs) == 1 and isinstance(inputs[0], Mapping) and not _filter_kwargs(model, inputs[0])
    )
    return receives_dict or bool(_filter_kwargs(model, {"labels": torch.empty(0)}))


@contextmanager
def set_eval_mode(model: Model | None) -> Iterator[None]:
    """Enter eval mode without gradients, and restore the mode of each submodule on exit."""
    modules = model.modules() if isinstance(model, nn.Module) else []
    original_modes = [(module, module.training) for module in modules]
    try:
        if isinstance(model, nn.Module):
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, is_training in original_modes:
            module.training = is_training
