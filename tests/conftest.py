"""The Hypothesis profile and the fixtures of the entire test suite."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The directory of real data sets, outside the checkout because they are not distributable."""
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not (directory / "files").is_dir():
        pytest.skip("the data directory ../shared/files does not exist")
    return directory


@pytest.fixture(scope="session")
def unavailable():
    """A function to call if a server or model is missing: `pytest.skip`, or `pytest.fail` in CI."""
    return pytest.fail if os.environ.get("CI") else pytest.skip
