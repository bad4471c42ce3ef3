"""Matching of class labels to column names."""

import re
from collections.abc import Sequence

from calibrant.validation.constants import BINARY_CLASS_WORDS, GENERIC_SCORE_WORDS
from calibrant.validation.options import Label


def match_labels_to_columns(
    labels: Sequence[Label], names: Sequence[Label] | None
) -> list[int] | None:
    """Return the index in `names` of each label's column, or None unless every label has one.

    The label "cat" matches "cat", "Cat", "p_cat" or "cat_prob". A prefix or a suffix is ignored
    only if all `names` share it.
    """
    if names is None:
        return None
    for normalize in (_format_name, _normalize_case, _normalize_separators):
        label_keys, name_keys = list(map(normalize, labels)), list(map(normalize, names))
        suffix_lengths = _list_prefix_lengths([key[::-1] for key in name_keys])
        for prefix_length in _list_prefix_lengths(name_keys):
            for suffix_length in suffix_lengths:
                index_by_stem = {
                    key[prefix_length : len(key) - suffix_length]: index
                    for index, key in enumerate(name_keys)
                }
                indices = [index_by_stem[key] for key in label_keys if key in index_by_stem]
                if len(index_by_stem) == len(name_keys) and len(set(indices)) == len(label_keys):
                    return indices
    return None


def match_label_columns(
    score_names: Sequence[Label], label_names: Sequence[Label]
) -> list[int] | None:
    """Return the label column of each score column, or None if the names do not match."""
    if (score_indices := match_labels_to_columns(label_names, score_names)) is not None:
        return sorted(range(len(score_indices)), key=score_indices.__getitem__)
    return match_labels_to_columns(score_names, label_names) or match_labels_to_columns(
        strip_common_affixes(score_names), label_names
    )


def strip_common_affixes(names: Sequence[Label]) -> list[str]:
    """Remove the longest common prefix and the longest common suffix from `names`."""
    texts = [_format_name(name) for name in names]
    prefix_length = len(_find_common_prefix(texts))
    suffix_length = len(_find_common_prefix([text[prefix_length:][::-1] for text in texts]))
    return [text[prefix_length : len(text) - suffix_length] for text in texts]


def extract_distinguishing_words(names: Sequence[Label]) -> list[str]:
    """Remove the words that all `names` share, so that "p_true" and "p_false" lose the "p"."""
    word_lists = [_split_words(name) for name in names]
    return [
        " ".join(word for word in words if not all(word in others for others in word_lists))
        for words in word_lists
    ]


def is_named_for_label(name: Label, label: Label) -> bool:
    """Return whether `name` is `label` plus generic words, as in ".pred_No" or "P(low)"."""
    label_words = _split_words(label)
    return bool(label_words) and label_words == [
        word
        for word in _split_words(name)
        if word in label_words or word not in GENERIC_SCORE_WORDS
    ]


def is_negative_class_name(name: Label) -> bool:
    """Return whether the column `name` denotes a negative class, as "p_0" or "p_not_churn" does."""
    if name is None:
        return False
    return not {"no", "not", "non"}.isdisjoint(_split_words(name)) or any(
        is_named_for_label(name, word) for word, code in BINARY_CLASS_WORDS.items() if code == 0
    )


def _format_name(name: Label) -> str:
    return str(int(name) if isinstance(name, float) and name.is_integer() else name)


def _normalize_case(name: Label) -> str:
    return _format_name(name).strip().casefold()


def _normalize_separators(name: Label) -> str:
    """Normalize case and separators, since tools rewrite "Stage II" as "Stage_II" or "Stage.II"."""
    text = _normalize_case(name)
    return re.sub(r"[\s_.\-/]+", "_", text) if isinstance(name, str) else text


def _split_words(name: Label) -> list[str]:
    """Split `name` into lower-case words and numbers, at separators and camel-case boundaries."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", _format_name(name))
    return re.findall(r"[^\W\d_]+|\d+", text.casefold())


def _find_common_prefix(texts: list[str]) -> str:
    first, last = min(texts), max(texts)
    return next((first[:i] for i, character in enumerate(first) if character != last[i]), first)


def _list_prefix_lengths(texts: list[str]) -> list[int]:
    """List the lengths of the common prefix that may be stripped: 0, all, or up to a separator."""
    prefix = _find_common_prefix(texts)
    separator_ends = [i + 1 for i, character in enumerate(prefix[:100]) if not character.isalnum()]
    return sorted({0, len(prefix), *separator_ends})
