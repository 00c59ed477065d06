"""A slide's review form: its fields, and the validation of the edits that the page sends."""

import re
from dataclasses import dataclass
from typing import Self

import msgspec

from wsitool.artifacts.records import Json
from wsitool.errors import UsageError, check_option
from wsitool.viewer.catalog import SlideCatalog
from wsitool.viewer.review_file import NOTE_COLUMN, VERDICT_COLUMN
from wsitool.viewer.review_table import (
    NO_LABEL,
    ORIGINAL_SUFFIX,
    CellEdit,
    ReviewedSlide,
    ReviewTable,
)

VERDICTS = "agree", "disagree", "unsure", ""
DEFAULT_LABEL_COLUMN = "label"
MAX_VALUE_LENGTH = 30_000  # characters; a cell of an Excel worksheet holds 32,767
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")


@dataclass(frozen=True)
class ReviewForm:
    table: ReviewTable
    slide: ReviewedSlide
    classes_by_column: dict[str, list[str]]  # the label columns; a number has no classes
    predicted_column: str | None  # the column whose prediction the verdict is about

    @classmethod
    def from_catalog(cls, table: ReviewTable, catalog: SlideCatalog, index: int) -> Self:
        """Build the form of the slide at `index`, with a field for each class or number target.

        A slide without a prediction gets the fields of the other slides.
        """
        header = catalog.try_read_header(index)
        prediction = header.prediction if header else None
        slide, predicted_column = ReviewedSlide(catalog.slides[index].id), None
        if header and prediction:
            result, model = prediction.first_target, header.settings.get("model") or ""
            slide = ReviewedSlide(slide.id, catalog.read_patient_id(index), result.label, model)
            predicted_column = result.target
        if (prediction := prediction or catalog.find_any_prediction()) is None:
            return cls(table, slide, {DEFAULT_LABEL_COLUMN: []}, None)
        classes_by_column = {
            result.target: list(result.probabilities)
            for result in prediction.target_predictions
            if result.probabilities or "value" in result.values
        }
        return cls(table, slide, classes_by_column, predicted_column)

    @property
    def editable_columns(self) -> list[str]:
        return [VERDICT_COLUMN, NOTE_COLUMN, *self.classes_by_column]

    def describe(self) -> Json:
        """Return the data from which the page builds the form."""
        return {
            "fileName": self.table.path.name,
            "classes": self.classes_by_column,
            "prediction": self.slide.prediction,
            "predictedColumn": self.predicted_column,
            "originalSuffix": ORIGINAL_SUFFIX,
        }

    def read_values(self) -> dict[str, str]:
        """Return each editable column's value, and each label's value before the review."""
        original_columns = {column: column + ORIGINAL_SUFFIX for column in self.classes_by_column}
        columns = [*self.editable_columns, *original_columns.values()]
        values = self.table.read_values(self.slide.id, columns)
        for column, original_column in original_columns.items():
            original_label = values[original_column] or values[column]
            values[original_column] = "" if original_label == NO_LABEL else original_label
        return values

    def save_edits(self, body: bytes) -> bool:
        """Save `body`, the JSON of a `CellEdit` for each column. Return False after a conflict."""
        try:
            edits = msgspec.json.decode(body, type=dict[str, CellEdit])
        except (msgspec.DecodeError, UnicodeError) as error:
            raise UsageError(f"the request body is invalid ({error})") from error
        check_option(bool(edits), "the request body has no edits")
        for column, edit in edits.items():
            check_option(column in self.editable_columns, f"the form has no column {column!r}")
            check_option(
                column != VERDICT_COLUMN or edit.new in VERDICTS,
                f"{column} takes agree, disagree or unsure, got {edit.new!r}",
            )
            check_option(
                len(edit.new) <= MAX_VALUE_LENGTH and not CONTROL_CHARACTER.search(edit.new),
                f"{column} takes at most {MAX_VALUE_LENGTH:,} characters and no control characters",
            )
        return self.table.save_edits(self.slide, edits, self.classes_by_column)
