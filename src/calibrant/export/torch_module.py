"""Export of a calibration map as a torch module that runs the map's own functions on tensors."""

import hashlib
import json
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Self

import array_api_compat.torch  # noqa: F401 (torch.compile cannot trace a first import)
import numpy as np
import torch
from torch import Tensor, nn

from calibrant.exceptions import InvalidInputError, InvalidParameterError
from calibrant.export.graph import compute_graph_probabilities
from calibrant.maps import CalibrationMap
from calibrant.runtime import document
from calibrant.runtime.model import CalibrationModel, to_input_array_type
from calibrant.runtime.schema import MAP, get_saved_keys
from calibrant.validation.categories import validate_categorical_column
from calibrant.validation.containers import ArrayLike
from calibrant.validation.masks import DEFAULT_MASK_GAP
from calibrant.validation.schema import cast_tensor_to_float
from calibrant.validation.segments import SegmentEncoder


def get_float64_device(device: torch.device) -> torch.device:
    """Return `device`, or the CPU in place of MPS, which does not support float64."""
    return torch.device("cpu") if device.type == "mps" else device


def set_full_precision(x: Tensor) -> AbstractContextManager[object]:
    """Disable autocast on the device of `x`, so that matrix products are not in half precision."""
    device_type = x.device.type
    is_enabled = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.autocast(device_type, enabled=False) if is_enabled else nullcontext()


class MapBuffers(nn.Module):
    """A map's arrays as float64 buffers, which follow ``.to(device)`` but never change dtype.

    The buffers are named by saved keys, since their names are the keys of a ``state_dict``.
    """

    def __init__(self, calibration_map: CalibrationMap, *, persistent: bool = True) -> None:
        super().__init__()

        def register_array(name: str, array: np.ndarray) -> np.ndarray:
            self.register_buffer(name, torch.tensor(array, dtype=torch.float64), persistent)
            return array

        with torch.inference_mode(False):  # autograd cannot use inference tensors
            self.host_map = calibration_map.transform_arrays(register_array, get_saved_keys)

    def get_device_map(self) -> CalibrationMap:
        """Return the map with each array replaced by its buffer."""
        return self.host_map.transform_arrays(lambda name, _: getattr(self, name), get_saved_keys)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move_buffer(name: str, array: np.ndarray) -> np.ndarray:
            buffer = self.get_buffer(name)
            device = get_float64_device(fn(buffer.new_empty(0, dtype=torch.uint8)).device)
            if buffer.is_meta:  # a meta tensor has no data to copy
                buffer = torch.tensor(array, dtype=torch.float64, device=device)
            setattr(self, name, buffer.to(device))
            return array

        with torch.inference_mode(False):
            self.host_map.transform_arrays(move_buffer, get_saved_keys)
        return self


class CalibratorModule(nn.Module):
    """A module that is equivalent to ``transform``, except that an invalid row yields NaN."""

    def __init__(self, model: CalibrationModel) -> None:
        super().__init__()
        self.segments = model.segments
        self.map, self.n_classes = MapBuffers(model.map), len(model.classes)
        self.score_schema = model.score_schema
        self.register_buffer("form", torch.tensor(self._hash_structure(), dtype=torch.uint8))

    def _hash_structure(self) -> list[int]:
        """Return the SHA-256 of everything that determines the output, except the array values."""
        shapes = self.map.host_map.transform_arrays(lambda _, array: np.array(array.shape))
        # Checkpoints contain this hash, so its keys are those of format version 2.
        mask_rule = self.score_schema.mask_rule
        schema: dict[str, object] = {
            "scale": self.score_schema.scale.name,
            "keeps_masks": mask_rule.is_enabled,
            "missing_codes": self.score_schema.missing_codes,
            "spread": None,
        }
        if mask_rule.gap < DEFAULT_MASK_GAP:  # the gap of a sentinel such as −100
            schema["mask_gap"] = mask_rule.gap
        structure = [MAP.encode(shapes), schema, self.n_classes]
        content = json.loads(document.dumps({"structure": structure}))
        return list(hashlib.sha256(json.dumps(content["structure"]).encode()).digest())

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: object
    ) -> None:
        """Check that `state_dict` has this module's structure before any buffer is overwritten."""
        hash_key, map_prefix = f"{prefix}form", f"{prefix}map."
        arrays = {key: value for key, value in state_dict.items() if key.startswith(map_prefix)}
        is_compatible = True
        if hash_key in state_dict:
            is_compatible = state_dict[hash_key].tolist() == self._hash_structure()
        elif arrays:  # without a hash, only arrays equal to the current ones can be verified
            buffers = self.map.state_dict(prefix=map_prefix)
            is_compatible = arrays.keys() == buffers.keys() and all(
                arrays[key].tolist() == buffers[key].tolist() for key in buffers
            )
            state_dict[hash_key] = self.get_buffer("form")
        if not is_compatible:
            raise RuntimeError(
                "state_dict is from a calibrator with a different method, scale, size, settings "
                "or segments; save that calibrator, and use calibrant.load(path).to_torch()"
            )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(self, scores: Tensor, groups: ArrayLike | None = None) -> Tensor:
        """Compute calibrated probabilities for `scores`. A `PerGroup` also requires `groups`."""
        column_count = scores.shape[1] if scores.ndim == 2 else 1
        allowed_counts = (1, 2) if self.n_classes == 2 else (self.n_classes,)
        if scores.ndim not in (1, 2) or column_count not in allowed_counts:
            raise InvalidInputError(
                f"scores has shape {tuple(scores.shape)}, but this calibrator was fitted to "
                f"{self.n_classes} classes; pass one row per observation and one column per class"
            )
        if groups is not None and self.segments is None:
            raise InvalidParameterError(
                "groups is for a PerGroup, but this calibrator has no segments; omit groups"
            )
        x = cast_tensor_to_float(scores.to(get_float64_device(scores.device)))
        dtype = torch.promote_types(x.dtype, torch.float32)
        device_map = self.map.get_device_map()
        codes = None if self.segments is None else _encode_segments(self.segments, groups, x)
        with set_full_precision(x):
            return to_input_array_type(
                compute_graph_probabilities(device_map, self.score_schema, x, dtype, codes), scores
            )


def _encode_segments(segments: SegmentEncoder, groups: ArrayLike | None, x: Tensor) -> Tensor:
    """Return each row's segment code. Integer `groups` in a tensor are not copied to the host."""
    labels = segments.labels
    if not (
        isinstance(groups, Tensor) and labels and len(segments.by) == 1 and segments.is_integer
    ):
        codes = segments.encode(validate_categorical_column(groups, "groups", len(x)), warn=True)
        return torch.as_tensor(codes, device=x.device)
    sorted_labels, order = torch.tensor(labels, device=x.device).sort()
    groups = groups.to(x.device).reshape(x.shape[0])
    index = torch.searchsorted(sorted_labels, groups.long()).clamp(max=len(labels) - 1)
    return torch.where(sorted_labels[index] == groups, order[index], len(labels))
