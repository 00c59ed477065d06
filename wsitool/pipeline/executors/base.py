"""The task protocol of all executors, and the executor that runs in this process."""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from wsitool.utils.parallel import map_with_prefetch, run_in_threads


class Task[Item, Prepared, Result](Protocol):
    """A two-phase task: `prepare` loads an item, and `write` computes and stores its result.

    Both phases run in one process. `prepare` may prefetch later items while `write` runs.
    """

    def prepare(self, item: Item, /) -> Prepared: ...

    def write(self, prepared: Prepared, /) -> Result: ...


@dataclass(frozen=True)
class ThreadExecutor:
    thread_count: int = 1
    prefetch_count: int = 0  # threads that prepare the next items, if `thread_count` is 1

    def map[Item, Prepared, Result](
        self,
        task: Task[Item, Prepared, Result],
        items: Iterable[Item],
        on_result: Callable[[Item, Result], None],
        output_directory: Path,
    ) -> None:
        """Run `task` for each item, and pass each result to `on_result`, in any order.

        `output_directory` is unused; it matches the signature of `RemoteExecutor.map`.
        """

        def run_item(item: Item) -> None:
            on_result(item, task.write(task.prepare(item)))

        if self.thread_count > 1 or not self.prefetch_count:
            run_in_threads(run_item, items, self.thread_count)
            return
        # `task.write` runs in the calling thread, so that Ctrl-C interrupts a slow slide.
        pairs = map_with_prefetch(
            lambda item: (item, task.prepare(item)), items, self.prefetch_count
        )
        with closing(pairs):
            for item, prepared in pairs:
                on_result(item, task.write(prepared))
