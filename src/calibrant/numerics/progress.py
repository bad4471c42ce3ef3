"""Progress bars for long computations."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_active_progress: ContextVar[Progress | None] = ContextVar("active_progress", default=None)


@contextmanager
def track_progress(title: str, enabled: bool = True) -> Iterator[Callable[[float], None]]:
    """Show a transient progress bar on stderr, if stderr is a terminal.

    Yield a callback that takes the completed fraction. Nested contexts add a bar below this one.
    """
    if not (enabled and sys.stderr is not None and sys.stderr.isatty()):
        yield lambda fraction: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with ExitStack() as stack:
        progress = _active_progress.get() or stack.enter_context(
            Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
        )
        stack.callback(_active_progress.reset, _active_progress.set(progress))
        task = progress.add_task(title, total=None)
        stack.callback(progress.remove_task, task)
        yield lambda fraction: progress.update(task, total=1, completed=fraction)
