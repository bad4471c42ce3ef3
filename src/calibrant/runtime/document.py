"""Read, write and migrate saved files: versioned JSON documents with exact floats.

Reading a document executes no code.
"""

import json
import os
from collections.abc import Callable, Mapping, Sequence

from calibrant.exceptions import ExportError, SavedFileError
from calibrant.validation.constants import MAX_SAVED_BYTES, MAX_SAVED_DEPTH
from calibrant.validation.errors import format_value

FORMAT_VERSION = 3
_DOCUMENT_PREFIX = b'{"format":"calibrant'
"""The start of every document, without whitespace."""
_VERSION_1_RENAMED_KEYS = {
    "affine-softmax": ("reach", "max_gap"),
    "adjusted-softmax": ("doubt", "smoothing"),
}
"""The old and the new key, by the kind of map."""
_VERSION_2_ROW_COUNT = 100
"""The row count that is assumed for a range, which describes a distribution only roughly."""

type JsonValue = bool | int | float | str | Sequence[JsonValue] | Mapping[str, JsonValue] | None
"""A value that `json.dumps` accepts."""
type FilePath = str | os.PathLike[str]


def dumps(content: Mapping[str, object], document_type: str = "calibrator") -> bytes:
    """Serialize `content` with a format and version header, one top-level key per line."""
    document = {"format": f"calibrant {document_type}", "version": FORMAT_VERSION, **content}
    entries = (
        f'  "{key}": {json.dumps(value, allow_nan=False, default=_to_jsonable)}'
        for key, value in document.items()
    )
    data = ("{\n" + ",\n".join(entries) + "\n}\n").encode()
    if len(data) > MAX_SAVED_BYTES:
        raise ExportError(
            f"the serialized {document_type} has {len(data):,} bytes, but a saved file is limited "
            f"to {MAX_SAVED_BYTES >> 20} MB"
        )
    return data


def _to_jsonable(value: object) -> object:
    """Convert a NumPy value or a range to a type that `json.dumps` supports."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, range):
        return list(value)
    raise build_unserializable_error(value)


def build_unserializable_error(value: object) -> ExportError:
    """Build the error for a `value` that has no JSON representation."""
    return ExportError(
        f"{format_value(value)} of type {type(value).__name__} cannot be saved as JSON; use "
        "strings or numbers as labels and column names"
    )


def write(path: FilePath, data: bytes) -> None:
    """Write `data` to `path` atomically."""
    # A local import keeps shutil and tempfile out of the start-up time of `load`.
    from calibrant.runtime.atomic_write import replace_atomically

    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


def load[T](
    source: FilePath | bytes,
    decode: Callable[[dict[str, JsonValue]], T],
    document_type: str = "calibrator",
) -> T:
    """Parse and migrate the document in `source`, and return ``decode(content)``.

    A ValueError or OverflowError from `decode` is raised again as a SavedFileError.
    """
    if isinstance(source, bytes | bytearray | memoryview):
        source_name, data = "the data", bytes(source)
    else:
        source_name = os.fspath(source)
        with open(source, "rb") as file:
            byte_count = os.fstat(file.fileno()).st_size
            _check_size(byte_count, source_name)
            data = file.read((byte_count or MAX_SAVED_BYTES) + 1)  # the size of a pipe is 0
    version, content = _parse_document(data, source_name, document_type)
    try:
        if version == 1:
            _migrate_version_1(content, document_type)
        if version <= 2:
            _migrate_version_2(content, document_type)
        return decode(content)
    except (ValueError, OverflowError) as error:
        raise SavedFileError(f"{source_name} is damaged: {error}") from None


def _check_size(byte_count: int, source_name: str) -> None:
    if byte_count > MAX_SAVED_BYTES:
        raise SavedFileError(
            f"{source_name} exceeds the size limit of {MAX_SAVED_BYTES >> 20} MB for a saved file"
        )


def _parse_document(
    data: bytes, source_name: str, document_type: str
) -> tuple[int, dict[str, JsonValue]]:
    """Parse `data`, check its header and its limits, and return its version and its content."""
    _check_size(len(data), source_name)
    depth_error = SavedFileError(
        f"{source_name} exceeds the JSON nesting limit of {MAX_SAVED_DEPTH} levels"
    )
    format_error = SavedFileError(
        f"{source_name} is not a {document_type} saved by calibrant: expected a JSON object with "
        f'"format": "calibrant {document_type}"'
    )
    try:
        document = json.loads(data)
    except RecursionError:
        raise depth_error from None
    except ValueError as error:
        prefix = b"".join(data[:200].split())[: len(_DOCUMENT_PREFIX)]
        if _DOCUMENT_PREFIX.startswith(prefix):
            raise SavedFileError(
                f"{source_name} is truncated or damaged ({error}); save it again"
            ) from None
        raise format_error from None
    if (
        not isinstance(document, dict)
        or document.pop("format", None) != f"calibrant {document_type}"
    ):
        raise format_error
    version = document.pop("version", None)
    if type(version) is not int or version < 1:
        raise SavedFileError(
            f"{source_name} is damaged: version must be a positive integer, "
            f"got {format_value(version)}"
        )
    if version > FORMAT_VERSION:
        raise SavedFileError(
            f"{source_name} is from a newer calibrant: its format version is {version}, and the "
            f"latest supported version is {FORMAT_VERSION}; upgrade calibrant to load it"
        )
    containers: list[dict | list] = [document]
    for _ in range(MAX_SAVED_DEPTH):
        containers = [
            child
            for parent in containers
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    if containers:
        raise depth_error
    return version, document


def _migrate_version_1(content: dict[str, JsonValue], document_type: str) -> None:
    """Convert `content` to version 2 in place. The decoder rejects invalid content later."""
    if document_type == "summary":
        # Version 1 counted the unlabeled rows, but stored no cells for them.
        columns = ("segments", "labels", "segment", "cell", "label", "low", "high")
        content["unlabelled"] = {**{column: [] for column in columns}, "sums": [[]] * 5}
    else:
        saved_map = content.get("map")
        scale = saved_map.get("scale") if isinstance(saved_map, dict) else None
        content["intake"] = {
            "scale": scale,
            "keeps_masks": False,
            "missing_codes": [],
            "spread": None,
        }
        _migrate_version_1_map(saved_map)


def _migrate_version_1_map(saved_map: object) -> None:
    """Convert a map or a list of maps, and their nested maps, to version 2 in place."""
    if isinstance(saved_map, list):
        for item in saved_map:
            _migrate_version_1_map(item)
    if not isinstance(saved_map, dict):
        return
    for key in ("inner", "own"):
        _migrate_version_1_map(saved_map.get(key))
    kind = str(saved_map.get("kind"))
    if kind in _VERSION_1_RENAMED_KEYS:
        old_key, new_key = _VERSION_1_RENAMED_KEYS[kind]
        saved_map[new_key] = saved_map.pop(old_key, None)
    if kind == "per-group":
        groups = saved_map.pop("groups", None)
        saved_map["segments"] = {
            "by": [saved_map.pop("by", None)],
            "names": [[group] for group in groups] if isinstance(groups, list) else None,
            "spellings": [],
            "wall_clock": True,
        }


def _migrate_version_2(content: dict[str, JsonValue], document_type: str) -> None:
    """Convert `content` to version 3 in place. The decoder rejects invalid content later."""
    _add_feature_formats(content.get("map"))
    if document_type == "summary":
        content["dropped"] = {}
    if isinstance(state := content.get("state"), dict):
        state |= {"open": [], "ledger": [], "follow_up": None}
    options = content.get("options")
    is_scale_inferred = isinstance(options, dict) and options.get("scale") == "auto"
    for parent in (content, content.get("state")):
        if isinstance(parent, dict) and isinstance(score_schema := parent.get("intake"), dict):
            _migrate_version_2_schema(score_schema, is_scale_inferred)


def _migrate_version_2_schema(score_schema: dict[str, JsonValue], is_scale_inferred: bool) -> None:
    """Replace the range of the fitted scores with two quantiles, and add `masks`, in place."""
    is_enabled = score_schema.pop("keeps_masks", None)
    score_schema["masks"] = {"enabled": is_enabled, "gap": None, "masked_labels": 0}
    spread, codes = score_schema.pop("spread", ()), score_schema.get("missing_codes")
    score_schema["scale_inferred"] = is_scale_inferred
    score_schema["distribution"] = (
        {"quantiles": [spread.get("low"), spread.get("high")], "rows": _VERSION_2_ROW_COUNT}
        if isinstance(spread, dict)
        else spread
    )
    if isinstance(codes, list):  # 0 and 999 were often real scores
        score_schema["missing_codes"] = [
            code for code in codes if is_scale_inferred and code not in (0, 999)
        ]


def _add_feature_formats(saved_map: object) -> None:
    """Give each feature of a version 2 map the format of plain numbers and ISO 8601 dates."""
    match saved_map:
        case {"features": {"each": list(features)}, "score": score}:
            for feature in (*features, score):
                if isinstance(feature, dict):
                    feature.update(decimal=None, date_order=None, formatted=False, percent=False)
