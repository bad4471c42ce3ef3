"""Align a language model's logits with its labels, following Hugging Face's loss functions.

A causal model's logits at position t predict token t + 1, but its labels are a copy of its input.
An encoder-decoder model derives its decoder input from the labels, so it must receive them.
"""

from collections.abc import Iterator, Mapping
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from calibrant.exceptions import InvalidInputError
from calibrant.torch.model_io import Model, compute_model_logits, supports_labels_argument

HUGGING_FACE_IGNORE_INDEX = -100


class GenerativeModel(Protocol):
    """A Hugging Face model that can generate text."""

    config: object


def find_generative_model(model: Model | None) -> GenerativeModel | None:
    """Return the generative Hugging Face model inside `model`, at any depth, or None."""
    for module in model.modules() if isinstance(model, nn.Module) else [model]:
        if hasattr(module, "generate") and hasattr(module, "config"):
            can_generate = getattr(module, "can_generate", lambda: True)
            return cast(GenerativeModel, module) if can_generate() else None
    return None


def prepare_decoder_labels(
    generative_model: GenerativeModel | None, labels: object, ignore_index: int
) -> Tensor | None:
    """Convert token `labels` for an encoder-decoder. Return None for other labels or models."""
    if (
        generative_model is not None
        and getattr(generative_model.config, "is_encoder_decoder", False)
        and isinstance(labels, Tensor)
        and _is_token_matrix(labels)
    ):
        return labels.long().masked_fill(labels == ignore_index, HUGGING_FACE_IGNORE_INDEX)
    return None


def compute_aligned_logits(
    model: Model | None,
    generative_model: GenerativeModel | None,
    inputs: tuple[object, ...],
    labels: Tensor,
    ignore_index: int,
) -> tuple[Tensor, Tensor, bool]:
    """Run `model`. Return its logits, the aligned labels, and whether they are token-level."""
    decoder_labels = prepare_decoder_labels(generative_model, labels, ignore_index)
    logits = compute_model_logits(model, inputs, decoder_labels)
    labels = labels.to(logits.device)
    if not _is_token_matrix(labels) or logits.ndim != 3 or model is None:
        return logits, labels, False
    token_inputs = [
        x.to(labels.device)
        for x in _iter_tensors(inputs)
        if _is_token_matrix(x) and x.shape == labels.shape
    ]

    if (
        generative_model is not None
        and decoder_labels is not None
        and logits.shape[-1] >= getattr(generative_model.config, "vocab_size", 0)
    ):
        has_decoder_input = any(
            _match_tokens(labels[:, :-1], x[:, 1:], ignore_index) for x in token_inputs
        )
        if not has_decoder_input and not supports_labels_argument(model, inputs):
            raise InvalidInputError(
                f"model wraps an encoder-decoder {type(generative_model).__name__}, but cannot "
                "pass it the labels; add a `labels` argument to forward and pass it on, or add "
                "decoder_input_ids to each batch"
            )
        return logits, labels, True
    if logits.shape[:2] != labels.shape:
        return logits, labels, False

    next_labels = nn.functional.pad(labels[:, 1:].long(), (0, 1), value=ignore_index)
    is_input_copy = any(_match_tokens(labels, x, ignore_index) for x in token_inputs)
    if generative_model is not None:
        has_embeddings = isinstance(inputs[0], Mapping) and "inputs_embeds" in inputs[0]
        should_shift = is_input_copy or has_embeddings
    else:  # a model from another library may be an autoencoder, whose labels need no shift
        should_shift = is_input_copy and _is_causal(logits, labels, next_labels, ignore_index)
    return logits, next_labels if should_shift else labels, should_shift


def _is_token_matrix(x: Tensor) -> bool:
    return x.ndim == 2 and not x.is_floating_point() and x.dtype != torch.bool


def _match_tokens(labels: Tensor, tokens: Tensor, ignore_index: int) -> bool:
    """Return whether every entry of `labels` equals `tokens` or `ignore_index`."""
    return bool(((labels == tokens) | (labels == ignore_index)).all())


def _is_causal(logits: Tensor, labels: Tensor, next_labels: Tensor, ignore_index: int) -> bool:
    """Return whether the next token's logit exceeds the current token's at most positions."""
    pairs = torch.stack([labels.long(), next_labels], dim=-1)
    is_valid = ((pairs != ignore_index) & (pairs >= 0) & (pairs < logits.shape[-1])).all(dim=-1)
    current_logit, next_logit = logits.gather(-1, pairs * is_valid[..., None])[is_valid].unbind(-1)
    return bool((next_logit > current_logit).sum() > (next_logit < current_logit).sum())


def _iter_tensors(data: object) -> Iterator[Tensor]:
    """Yield the tensors in nested mappings, tuples and lists."""
    if isinstance(data, Tensor):
        yield data
    elif isinstance(data, Mapping | tuple | list):
        for item in data.values() if isinstance(data, Mapping) else data:
            yield from _iter_tensors(item)
