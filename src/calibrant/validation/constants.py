"""Input size limits, and the tokens that are recognized in labels, column names and dates."""

# Larger input is rejected before it is processed. Each limit is far above practical use.
MAX_BINS = 100_000
MAX_SUMMARY_BINS = 20_000_000
MAX_CLASSES = 1_000_000
MAX_SEGMENTS = 100_000
MAX_FEATURES = 2_000
MAX_PERIODS = 100_000
MAX_ITERATIONS = 10**9
MAX_SAVED_BYTES = 256 * 2**20
MAX_SAVED_DEPTH = 32

MAX_IN_MEMORY_ROWS = 1_000_000
MAX_IN_MEMORY_SCORES = 64_000_000

STRIP_CHARACTERS = " \t\r\n\0\xa0\ufeff"
"""Characters that are stripped from both ends of a label or a segment value."""
BOOLEAN_WORDS = {"yes": 1, "y": 1, "true": 1, "t": 1, "no": 0, "n": 0, "false": 0, "f": 0}
BINARY_CLASS_WORDS = BOOLEAN_WORDS | {
    "positive": 1,
    "pos": 1,
    "negative": 0,
    "neg": 0,
    "1": 1,
    "0": 0,
}
"""The binary class that each word in a column name denotes."""
GENERIC_SCORE_WORDS = {
    "p",
    "pr",
    "prob",
    "probs",
    "proba",
    "probability",
    "pred",
    "prediction",
    "predicted",
    "score",
    "logit",
    "logprob",
    "conf",
    "confidence",
    "pct",
    "class",
    "of",
    "is",
}
"""Words in the name of a score column that do not identify a class."""
MAX_TYPICAL_LOGIT = 20
"""Nonnegative scores that exceed it are points or percentages."""
MISSING_VALUE_CODES = (
    -1,
    -9,
    -99,
    -100,
    *(sign * (10**n - 1) for n in range(3, 10) for sign in (-1, 1)),
)
"""Sentinel numbers that commonly encode a missing value."""

MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
WEEKDAY_NAMES = "monday tuesday wednesday thursday friday saturday sunday"


def get_max_in_memory_rows(column_count: int) -> int:
    """Return the row count above which a table is summarized or subsampled instead of loaded."""
    return min(MAX_IN_MEMORY_ROWS, MAX_IN_MEMORY_SCORES // column_count)


def parse_boolean_word(word: object) -> int | None:
    """Parse `word` case-insensitively as 1 (yes, true) or 0 (no, false); otherwise return None."""
    return BOOLEAN_WORDS.get(str(word).strip(STRIP_CHARACTERS).casefold())


def find_name_by_prefix(prefix: str, names: str) -> int | None:
    """Return the 1-based index of the first of the space-separated `names` that has `prefix`.

    Return None if no name matches, or if `prefix` has fewer than three characters.
    """
    matches = (index for index, name in enumerate(names.split(), 1) if name.startswith(prefix))
    return next(matches, None) if len(prefix) >= 3 else None
