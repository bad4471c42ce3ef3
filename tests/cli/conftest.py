"""Fixture that runs the CLI in process, in an empty temporary directory."""

from typing import NamedTuple

import pytest

from calibrant.cli import main


class CliResult(NamedTuple):
    exit_code: int
    out: str
    err: str


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Return a function that runs the CLI with `command_line.split()` and `extra_args`."""
    monkeypatch.chdir(tmp_path)

    def run_cli(command_line, *extra_args):
        with pytest.raises(SystemExit) as exit_info:
            main([*command_line.split(), *map(str, extra_args)])
        return CliResult(exit_info.value.code, *capsys.readouterr())

    return run_cli
