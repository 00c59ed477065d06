"""The slides and patients that a model was trained on, for the check against data leakage."""

import re
from collections.abc import Iterable
from copy import replace
from itertools import chain
from pathlib import Path

import msgspec
import polars as pl

from wsitool.artifacts.header import Header
from wsitool.artifacts.model import RUN_DIRECTORY
from wsitool.artifacts.names import normalize_key
from wsitool.artifacts.records import compute_digest
from wsitool.artifacts.tables import read_table
from wsitool.slides.identity import REGION_SEPARATOR, ContentHash
from wsitool.utils.cache import compute_keyed_digest, get_key_id

SPLITS_FILE = "splits.parquet"
INHERITED_FILE = "inherited.parquet"  # the training sets of the models that this model builds on
LEFT_OUT_FILE = "left_out.parquet"  # the unused slides of the label table, with the reason
FAILED_REASON = "failed"  # in `LEFT_OUT_FILE`: the slide could not be read or encoded
IDENTIFIERS_FILE = "identifiers.parquet"  # each slide's value in every column of patient ids
TRAINING_SPLITS = ("train", "val")
UNUSED_SPLIT = "unused"  # the split of the patients that --train-fraction leaves out
_STRING_COLUMNS = ("slide_id", "patient_id", "fingerprint", "checksum")
TRAINING_SET_COLUMNS = dict.fromkeys(_STRING_COLUMNS, pl.String)
TRAINING_SET_SCHEMA = pl.Schema(TRAINING_SET_COLUMNS | {"identifiers": pl.List(pl.String)})


def format_identifier(column: str, value: str) -> str:
    """Return `COLUMN=VALUE` with both parts normalized, as a key for comparing patient ids."""
    return f"{re.sub(r'[\W_]', '', column).casefold()}={normalize_key(value)}"


def read_training_set(model_directory: Path) -> pl.DataFrame | None:
    """Return a model's training slides, or None if it has no `run/splits.parquet`.

    For a model of format 1, the `fingerprint` and `checksum` columns are null.
    """
    return read_run_training_set(model_directory / RUN_DIRECTORY)


def read_run_training_set(run_directory: Path) -> pl.DataFrame | None:
    """Read the training set in `run_directory`, including the rows of `INHERITED_FILE`."""
    if not (run_directory / SPLITS_FILE).exists():
        return None
    rows = read_table(run_directory / SPLITS_FILE).filter(pl.col("split").is_in(TRAINING_SPLITS))
    if (run_directory / IDENTIFIERS_FILE).exists():
        rows = rows.join(read_table(run_directory / IDENTIFIERS_FILE), "slide_id", "left")
    tables = [pl.DataFrame(schema=TRAINING_SET_SCHEMA), rows]
    if (run_directory / INHERITED_FILE).exists():
        tables.append(read_table(run_directory / INHERITED_FILE))
    training_set = pl.concat(tables, how="diagonal").select(*TRAINING_SET_SCHEMA)
    return training_set.unique(maintain_order=True)


def read_failed_slide_ids(model_directory: Path) -> set[str]:
    """Return the ids of the slides that failed when the model was trained, if it records them."""
    if not (path := model_directory / RUN_DIRECTORY / LEFT_OUT_FILE).exists():
        return set()
    return set(read_table(path).filter(reason=FAILED_REASON)["slide_id"])


def hash_ids(*ids: str) -> str:
    """Hash `ids` with the user's secret key, ignoring letter case, spacing and leading zeros."""
    # Apply `upper` first to match format 2, which hashed upper-case patient ids. For some
    # characters, `text.upper().casefold()` differs from `text.casefold()`.
    return compute_keyed_digest(compute_digest([normalize_key(text.upper()) for text in ids]))


class TrainingOverlap(msgspec.Struct, frozen=True):
    """The overlap between a set of predicted slides and a model's training set.

    `pairs` and `patients` are keyed hashes. Testing an id against them requires the secret key in
    the cache directory of the user who wrote them.
    """

    slides: list[str]  # predicted slides that were trained on, under any id
    id_collisions: list[str] = msgspec.field(name="namesakes")  # same id, different content
    pairs: list[str]  # `hash_ids(slide, patient)` of the whole training set
    patients: list[str]  # `hash_ids` of each patient and of each `format_identifier` key
    key_id: str  # identifies the key of `pairs` and `patients`

    @property
    def has_current_key(self) -> bool:
        return self.key_id == get_key_id()

    @classmethod
    def from_headers(cls, training_set: pl.DataFrame, headers: Iterable[Header]) -> TrainingOverlap:
        hashes_by_fingerprint: dict[str | None, list[ContentHash]] = {}
        for row in training_set["fingerprint", "checksum"].iter_rows():
            hashes_by_fingerprint.setdefault(row[0], []).append(ContentHash(*row))
        training_ids = set(map(normalize_key, training_set["slide_id"]))
        unhashed_ids = set(training_set.filter(pl.col("fingerprint").is_null())["slide_id"])
        slides, id_collisions = [], []
        for header in headers:
            slide_id, input_hash = header.slide.id, header.input_hash
            candidates = hashes_by_fingerprint.get(input_hash.fingerprint, [])
            if slide_id in unhashed_ids or any(map(input_hash.matches, candidates)):
                slides.append(slide_id)
            elif normalize_key(slide_id) in training_ids:
                id_collisions.append(slide_id)
        return cls(sorted(slides), sorted(id_collisions), [], [], "").with_digests(training_set)

    def with_digests(self, training_set: pl.DataFrame) -> TrainingOverlap:
        """Return a copy whose `pairs` and `patients` hash `training_set` with this user's key."""
        rows = training_set["slide_id", "patient_id"].rows()
        # A label table may list the whole slide of a region that was trained on.
        rows += [
            (slide.rsplit(REGION_SEPARATOR, 1)[0], patient)
            for slide, patient in rows
            if slide != patient
        ]
        pairs = {hash_ids(*row) for row in set(rows)}
        identifiers = chain.from_iterable(training_set["identifiers"].drop_nulls().to_list())
        patients = set(map(hash_ids, {*training_set["patient_id"], *identifiers}))
        return replace(self, pairs=sorted(pairs), patients=sorted(patients), key_id=get_key_id())
