"""Output of the CLI: output files, status lines, error messages and exit statuses.

A failed command leaves no partial output file, overwrites no input file, and prints one line on
standard error.
"""

import io
import os
import signal
import stat
import sys
import traceback
import warnings
from collections.abc import Buffer, Callable, Generator, Iterable, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, cast

import typer

from calibrant.exceptions import InvalidParameterError
from calibrant.validation.options import CLI_MODE

ERROR_EXIT_STATUS = 2
"""The exit status of every error. Status 1 is reserved for a failed gate or a drift alarm."""

_MAX_BUFFERED_BYTES = 1 << 24


def is_stdout(path: Path | None) -> bool:
    """Return whether `path` denotes standard output and has no suffix that selects a format."""
    from calibrant.runtime.atomic_write import get_file_descriptor

    return (
        path is not None
        and not path.suffix
        and (path == Path("-") or get_file_descriptor(path) == 1)
    )


def check_output_paths(outputs: Sequence[Path | None], inputs: Sequence[Path]) -> None:
    """Check that `outputs` are distinct files in existing directories, and are not `inputs`.

    Standard output always counts as an output. Standard input counts as an input once it has been
    read from.
    """
    output_paths = [path for path in outputs if path is not None]
    if len({path.resolve() for path in output_paths}) < len(output_paths):
        raise InvalidParameterError(
            f"--output and --report are both {output_paths[0]}; pass a different file to each"
        )
    input_stats = [path.stat() for path in inputs if path.exists()]
    if (stdin_stat := _get_stream_stat(sys.stdin)) and os.lseek(sys.stdin.fileno(), 0, os.SEEK_CUR):
        input_stats.append(stdin_stat)

    def is_input(file_stat: os.stat_result) -> bool:
        return any(os.path.samestat(file_stat, input_stat) for input_stat in input_stats)

    if (stdout_stat := _get_stream_stat(sys.stdout)) and is_input(stdout_stat):
        raise InvalidParameterError(
            "standard output is redirected to an input file; redirect it to another file"
        )
    for path in output_paths:
        if path.is_dir():
            raise InvalidParameterError(f"the output path {path} is a directory; pass a file name")
        if not path.parent.is_dir():
            raise InvalidParameterError(
                f"cannot write {path}: the directory {path.parent} does not exist; create it first"
            )
        if path.is_file() and is_input(path.stat()):
            raise InvalidParameterError(
                f"the output path {path} is also an input file; pass another file name"
            )


def _get_stream_stat(stream: IO[str] | None) -> os.stat_result | None:
    """Return the status of the regular file to which `stream` is redirected, or None."""
    if stream is None:
        return None
    try:
        file_stat = os.fstat(stream.fileno())
    except OSError, ValueError:  # the stream is closed or in memory
        return None
    return file_stat if stat.S_ISREG(file_stat.st_mode) else None


@contextmanager
def open_output(path: Path | None) -> Generator[IO[bytes]]:
    """Open `path` for an atomic write, or buffered standard output if `path` is None."""
    from calibrant.runtime.atomic_write import replace_atomically

    if path is not None:
        try:
            with replace_atomically(path) as temporary_path, open(temporary_path, "wb") as file:
                yield file
        except OSError as error:
            error.filename = error.filename or str(path)  # write errors have no file name
            raise
        return
    writer = _DeferredWriter(sys.stdout.buffer)
    yield cast(IO[bytes], writer)
    writer.write_buffer()


class _DeferredWriter(io.RawIOBase):
    """A writer that buffers up to `_MAX_BUFFERED_BYTES`, and ignores ``flush``.

    If a small input file turns out to be invalid, a pipe therefore receives no partial output.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._buffer = stream, bytearray()

    def write(self, data: Buffer) -> int:
        self._buffer += data
        if len(self._buffer) > _MAX_BUFFERED_BYTES:
            self.write_buffer()
        return memoryview(data).nbytes

    def write_buffer(self) -> None:
        """Write the buffered bytes to the stream, and flush it."""
        while self._buffer:  # a write to an unbuffered stream may be partial
            del self._buffer[: self._stream.write(self._buffer)]
        self._stream.flush()


def escape_unprintable(value: object) -> str:
    """Convert `value` to a string in which terminal control characters are escaped."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def print_metadata(
    metadata: Iterable[tuple[str, str]], report_path: Path | None = None, use_stderr: bool = False
) -> None:
    """Print (title, text) pairs in two columns, followed by `report_path` if it is not None."""
    if report_path is not None:
        metadata = [*metadata, ("Report", str(report_path))]
    for title, text in metadata:
        line = f"{title:<10}{escape_unprintable(text)}"
        typer.echo(line, err=use_stderr or is_stdout(report_path))


def run_command(command: Callable[[], int | None]) -> int:
    """Run `command`, print its warnings and errors on standard error, and return its status."""
    # Convert SIGTERM to an exception, so that context managers remove their temporary files.
    previous_handler = signal.signal(
        signal.SIGTERM, lambda signal_number, frame: sys.exit(128 + signal_number)
    )
    cli_mode_token = CLI_MODE.set(True)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _print_diagnostic("warning", message)
            status = command()
        sys.stdout.flush()
        return status or 0
    except BaseException as error:  # a panic in a Rust extension is not an Exception
        return _handle_error(_unwrap_error(error))
    finally:
        CLI_MODE.reset(cli_mode_token)
        signal.signal(signal.SIGTERM, previous_handler)
        _discard_unwritable_streams()


def _unwrap_error(error: BaseException) -> BaseException:
    """Return the exception that `error` masks, or `error` itself.

    Click converts BrokenPipeError to exit status 1, and EOFError to Abort.
    """
    cause = error.__context__
    if isinstance(error, SystemExit) and error.code == 1 and isinstance(cause, BrokenPipeError):
        return cause
    if isinstance(error, typer.Abort) and isinstance(cause, EOFError):
        return cause
    # Closing a partially written file may raise another exception, which masks the interrupt.
    while cause is not None:
        if isinstance(cause, KeyboardInterrupt | SystemExit):
            return cause
        cause = cause.__context__
    return error


def _handle_error(error: BaseException) -> int:
    """Print a message for `error`, unless a signal caused it, and return the exit status."""
    if isinstance(error, BrokenPipeError):
        return 141  # 128 + SIGPIPE
    if isinstance(error, KeyboardInterrupt | typer.Abort):
        return 130  # 128 + SIGINT
    if isinstance(error, SystemExit) and error.code in (None, 0, 128 + signal.SIGTERM):
        return int(error.code or 0)
    if isinstance(error, OSError):
        parts = filter(None, [error.filename, error.strerror or error])
        _print_diagnostic("error", ": ".join(map(str, parts)))
    elif isinstance(error, MemoryError):
        _print_diagnostic("error", "there is not enough memory")
    elif isinstance(error, ValueError | ImportError):
        _print_diagnostic("error", error)
    elif isinstance(error, typer.TyperException):
        if (message := error.format_message()).startswith("Usage:"):
            _print_to_stderr(message)
        else:
            _print_diagnostic("error", message)
    elif sys.flags.dev_mode:
        _print_to_stderr("".join(traceback.format_exception(error)))
    else:
        advice = "to report it, run the command again with PYTHONDEVMODE=1 for a traceback"
        _print_diagnostic("error", f"unexpected {type(error).__name__}: {error}; {advice}")
    return ERROR_EXIT_STATUS


def _print_diagnostic(severity: str, message: object) -> None:
    """Print `message` as a single line on standard error, prefixed by `severity`."""
    _print_to_stderr(f"{severity}: {' '.join(str(message).splitlines())}")


def _print_to_stderr(text: str) -> None:
    with suppress(OSError):  # a full disk behind stderr must not change the exit status
        typer.echo(text, err=True)


def _discard_unwritable_streams() -> None:
    """Redirect standard streams that cannot be flushed to the null device.

    The interpreter flushes them again at exit, and a failure there would change the exit status.
    """
    for stream in filter(None, [sys.stdout, sys.stderr]):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
