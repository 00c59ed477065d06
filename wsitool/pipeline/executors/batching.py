"""An executor for items whose work is too short to send them to worker processes one at a time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from wsitool.errors import WorkerDiedError
from wsitool.pipeline.executors.base import Task
from wsitool.pipeline.executors.remote import RemoteExecutor

BATCH_SIZE = 50


@dataclass(frozen=True)
class BatchingExecutor:
    """Sends items to worker processes in batches of BATCH_SIZE."""

    create_executor: Callable[[], RemoteExecutor]

    def map[Item, Prepared, Result](
        self,
        task: Task[Item, Prepared, Result],
        items: Iterable[Item],
        on_result: Callable[[Item, Result | WorkerDiedError], None],
        output_directory: Path,
    ) -> None:
        """Run `task` for each item, and call `on_result` in this process, in any order.

        The items of a batch that terminates its worker are retried separately, so that only the
        item that causes the crash fails.
        """
        retries: list[Item] = []

        def record_batch(batch: Sequence[Item], results: list[Result] | WorkerDiedError) -> None:
            if isinstance(results, WorkerDiedError):
                retries.extend(batch)
            else:
                for item, result in zip(batch, results, strict=True):
                    on_result(item, result)

        batches = batched(items, BATCH_SIZE, strict=False)
        self.create_executor().map(_BatchTask(task), batches, record_batch, output_directory)
        if retries:
            self.create_executor().map(task, retries, on_result, output_directory)


@dataclass(frozen=True)
class _BatchTask[Item, Prepared, Result]:
    task: Task[Item, Prepared, Result]

    def prepare(self, batch: Sequence[Item]) -> Sequence[Item]:
        return batch

    def write(self, batch: Sequence[Item]) -> list[Result]:
        return [self.task.write(self.task.prepare(item)) for item in batch]
