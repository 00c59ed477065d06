"""Progress reporting for long-running work. Log messages use the `wsitool` logger."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

ProgressCallback = Callable[[int], None]


class Progress:
    """Reports nothing. Subclass it to draw progress bars or to react to finished artifacts."""

    @contextmanager
    def task(self, name: str, total: int | None, unit: str) -> Iterator[ProgressCallback]:
        """Track a task. The yielded callback takes the number of units done since its last call."""
        yield lambda _: None

    def finished(self, artifact: Path) -> None:
        """Handle an artifact that was just written, or was already up to date."""

    def __reduce__(self) -> tuple[type[Progress], tuple[()]]:
        """Unpickle as the silent base class in worker processes."""
        return Progress, ()


SILENT_PROGRESS = Progress()
