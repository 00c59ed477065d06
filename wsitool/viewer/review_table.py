"""The table of `view --review`. Every read and write goes to the file, which others may edit."""

import logging
import os
import shutil
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import msgspec

from wsitool.artifacts.names import SlideIdIndex, parse_slide_ids
from wsitool.cohort.input_slides import InputSlides
from wsitool.cohort.patients import PATIENT_COLUMNS
from wsitool.cohort.table import SLIDE_COLUMNS
from wsitool.cohort.table_formats import check_table_size
from wsitool.errors import InputError, check_option
from wsitool.utils.files import lock_directory, replace_atomically
from wsitool.viewer.review_file import VERDICT_COLUMN, ReviewFile, Row

log = logging.getLogger(__name__)

TIME_COLUMN, PREDICTION_COLUMN, MODEL_COLUMN = "review_time", "review_prediction", "review_model"
ORIGINAL_SUFFIX = "_before_review"  # of the column that keeps a label's earlier value
NO_LABEL = "(none)"  # in that column, where an empty cell means that the label was never edited


class CellEdit(msgspec.Struct, frozen=True):
    old: str  # the value that the page showed
    new: str


class ReviewedSlide(NamedTuple):
    """A slide, with the values that are recorded beside its verdict; "" if one is unknown."""

    id: str
    patient: str = ""
    prediction: str = ""
    model: str = ""


class ReviewTable:
    def __init__(self, path: Path, inputs: InputSlides, labels_path: Path | None) -> None:
        """Validate the review table at `path`, or create it from the labels at `labels_path`."""
        self.path, self._inputs, self._thread_lock = path.resolve(), inputs, threading.Lock()
        self._id_index = SlideIdIndex([*inputs.ids, *map(inputs.get_whole_slide_id, inputs.ids)])
        check_option(path.suffix.lower() == ".csv", f"--review takes a .csv file, got {path}")
        directory = self.path.parent
        check_option(
            directory.is_dir() and os.access(directory, os.W_OK),
            f"--review {path}: {directory} is not a writable directory",
        )
        with self._lock():
            if not self.path.exists():
                self._write(ReviewFile.from_labels(labels_path), None)
                return
            self._read()
        check_option(os.access(self.path, os.W_OK), f"--review {path} is read-only")
        if labels_path:
            log.info("continuing the review in %s, so %s is not copied again", path, labels_path)

    def read_verdicts(self) -> dict[str, str]:
        """Return the verdict of each slide that has a row; "" if it is not reviewed."""
        table, _ = self._read()
        verdicts = table.get_values(table.rows, VERDICT_COLUMN)
        return {
            slide_id: _get_first_value([verdicts[index] for index in indices])
            for slide_id, indices in self._index_rows(table).items()
        }

    def read_values(self, slide_id: str, columns: Collection[str]) -> dict[str, str]:
        """Return the slide's value in each of `columns`; "" if there is none."""
        table, _ = self._read()
        rows = self._find_rows(table, slide_id) or self._find_whole_slide_rows(table, slide_id)
        return {column: _get_first_value(table.get_values(rows, column)) for column in columns}

    def save_edits(
        self, slide: ReviewedSlide, edits: Mapping[str, CellEdit], label_columns: Collection[str]
    ) -> bool:
        """Apply `edits`, which are keyed by column, to the slide's rows in one atomic write.

        Return False and write nothing if another writer has changed one of the edited cells.
        The first edit of a cell in `label_columns` also saves a copy of its value.
        """
        with self._lock():
            table, content = self._read()
            rows = self._find_rows(table, slide.id) or [self._append_row(table, slide)]
            for column, edit in edits.items():
                value = _get_first_value(table.get_values(rows, column))
                if value not in (edit.old, edit.new.strip()):
                    return False
                original_column = column + ORIGINAL_SUFFIX
                if column in label_columns and not any(table.get_values(rows, original_column)):
                    table.set_value(rows, original_column, value or NO_LABEL)
                table.set_value(rows, column, edit.new.strip())
            if VERDICT_COLUMN in edits:
                table.set_value(rows, PREDICTION_COLUMN, slide.prediction)
                table.set_value(rows, MODEL_COLUMN, slide.model)
            timestamp = datetime.now().astimezone().isoformat(timespec="seconds")
            table.set_value(rows, TIME_COLUMN, timestamp)
            self._write(table, content)
        return True

    @contextmanager
    def _lock(self) -> Iterator[None]:
        with self._thread_lock, lock_directory(self.path.parent):
            yield

    def _read(self) -> tuple[ReviewFile, bytes]:
        """Return the parsed table and the file's content."""
        check_table_size(self.path, self.path.stat().st_size)
        content = self.path.read_bytes()
        return ReviewFile.decode(content, self.path), content

    def _write(self, table: ReviewFile, expected_content: bytes | None) -> None:
        """Replace the file, unless a program that ignores the lock has changed it.

        `expected_content` is None if the file must not exist.
        """

        def rename_if_unchanged(temp_path: Path, path: Path) -> None:
            if (path.read_bytes() if path.exists() else None) != expected_content:
                raise InputError(f"another program changed {path} during the save; save again")
            temp_path.replace(path)

        with replace_atomically(self.path, rename_if_unchanged) as temp_path:
            temp_path.touch()
            if expected_content is not None:
                shutil.copymode(self.path, temp_path)
                with suppress(PermissionError):  # the user is not a member of the file's group
                    os.chown(temp_path, -1, self.path.stat().st_gid)
            temp_path.write_bytes(table.encode())

    def _index_rows(self, table: ReviewFile) -> dict[str, list[int]]:
        """Return each slide's row indices. Names match slide ids as they do for `--labels`."""
        names = table.get_values(table.rows, table.find_column(SLIDE_COLUMNS) or "")
        ids, indices = parse_slide_ids(filter(None, names)), dict[str, list[int]]()
        input_ids = self._inputs.find_shortened_ids(set(ids.values()))
        for index, table_id in enumerate(map(ids.get, names)):
            name = input_ids.get(table_id, table_id) if table_id else ""
            for slide_id in self._id_index.find_matches(name):
                indices.setdefault(slide_id, []).append(index)
        return indices

    def _find_rows(self, table: ReviewFile, slide_id: str) -> list[Row]:
        return [table.rows[index] for index in self._index_rows(table).get(slide_id, ())]

    def _find_whole_slide_rows(self, table: ReviewFile, slide_id: str) -> list[Row]:
        """Return the rows whose values a region of a slide inherits while it has no row."""
        return self._find_rows(table, self._inputs.get_whole_slide_id(slide_id))

    def _append_row(self, table: ReviewFile, slide: ReviewedSlide) -> Row:
        """Append a row for `slide`, and return it.

        Only an empty table gains a patient column, because `train` rejects a partly filled one.
        """
        row = list(next(iter(self._find_whole_slide_rows(table, slide.id)), []))
        patient_column = table.find_column(PATIENT_COLUMNS)
        needs_patient = slide.patient and not row
        table.set_value([row], table.find_column(SLIDE_COLUMNS) or "", slide.id)
        if needs_patient and (patient_column or not table.rows):
            table.set_value([row], patient_column or PATIENT_COLUMNS[0], slide.patient)
        table.rows.append(row)
        return row


def _get_first_value(values: list[str]) -> str:
    return next(filter(None, values), "")
