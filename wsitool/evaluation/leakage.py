"""Detection of a model's training patients in a label table.

`evaluate`, `train --init` and `train --screen-model` apply the same rule. A patient is a training
patient in any of these cases:

- One of their slides has the same contents as a training slide.
- One of their slides has the id of a training slide, and the two patient ids do not conflict.
- Their patient id is that of a training patient, and is unlikely to match by chance: either it
  matches `UNIQUE_ID_PATTERN`, or another patient matches both by slide and by patient id, which
  shows that both tables use the same ids.

Every column of patient ids is compared with the training table's column of the same name.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from wsitool.artifacts.names import normalize_key
from wsitool.artifacts.training_set import TrainingOverlap, format_identifier, hash_ids
from wsitool.cohort.labels import SlideRecord
from wsitool.errors import SetupError, format_truncated_list
from wsitool.options.groups import PatientIds

# A TCGA barcode, a UUID or a record number: two cohorts do not share these by chance.
UNIQUE_ID_PATTERN = re.compile(r"tcga-|[0-9a-f]{8}-|.*\d{6}")
COINCIDENCE_HINT = "if the ids only coincide, give --patient-ids other"


@dataclass(frozen=True)
class Leakage:
    """The slides of a label table that belong to a model's training patients."""

    slide_ids: frozenset[str] = frozenset()
    id_matched_slide_ids: frozenset[str] = frozenset()  # those matched by id, not by contents
    # Only the patient id of these records matches, which may be a coincidence.
    ambiguous_records: Sequence[SlideRecord] = ()

    def check_unambiguous(self, slide_ids: Collection[str], model_name: object) -> None:
        """Raise `SetupError` if one of `slide_ids` is in `ambiguous_records`."""
        if patients := {row.patient for row in self.ambiguous_records if row.slide in slide_ids}:
            raise SetupError(
                f"{model_name}: the model was trained on patients with the ids "
                f"{format_truncated_list(patients)}, but on none of the slides listed for them. If "
                f"they are the same people, give --patient-ids same; {COINCIDENCE_HINT}"
            )

    def format_hint(self, slide_ids: Collection[str]) -> str:
        """Return a message suffix about --patient-ids, if one of `slide_ids` matches only by id."""
        if self.id_matched_slide_ids.isdisjoint(slide_ids):
            return ""
        return f"; they match by id and not by contents, so {COINCIDENCE_HINT}"


def find_leakage(
    records: Sequence[SlideRecord], overlap: TrainingOverlap, patient_ids: PatientIds | None
) -> Leakage:
    """Find the `records` of training patients. `patient_ids` is the value of --patient-ids."""
    trained_slides = set(overlap.slides)
    content_matches = {record.patient for record in records if record.slide in trained_slides}
    id_matches, ambiguous_patients = _match_ids(records, overlap, content_matches, patient_ids)
    id_matches -= content_matches
    patients = content_matches | id_matches
    return Leakage(
        frozenset(record.slide for record in records if record.patient in patients),
        frozenset(record.slide for record in records if record.patient in id_matches),
        [
            row
            for row in records
            if row.patient in ambiguous_patients and row.patient not in patients
        ],
    )


def _match_ids(
    records: Sequence[SlideRecord],
    overlap: TrainingOverlap,
    content_matches: set[str],
    patient_ids: PatientIds | None,
) -> tuple[set[str], set[str]]:
    """Return the patients that the ids identify as training patients, and the ambiguous ones."""
    if patient_ids == "other":
        return set(), set()
    colliding_ids = set(overlap.id_collisions)
    if not overlap.has_current_key:
        return {record.patient for record in records if record.slide in colliding_ids}, set()
    pair_digests, patient_digests = set(overlap.pairs), set(overlap.patients)
    # In a table without patient ids, `patient` equals the slide id, so it cannot conflict.
    slide_matches = {
        record.patient
        for record in records
        if hash_ids(record.slide, record.patient) in pair_digests
        or hash_ids(record.slide, record.slide) in pair_digests
        or (record.patient == record.slide and record.slide in colliding_ids)
    }
    patient_matches, unique_matches = set[str](), set[str]()
    for record in records:
        keys = {format_identifier(column, value): value for column, value in record.identifiers}
        for key, value in [(record.patient, record.patient), *keys.items()]:
            if hash_ids(key) in patient_digests:
                patient_matches.add(record.patient)
                if UNIQUE_ID_PATTERN.match(normalize_key(value)):
                    unique_matches.add(record.patient)
    if patient_ids == "same" or patient_matches & (slide_matches | content_matches):
        return slide_matches | patient_matches, set()
    return slide_matches | unique_matches, patient_matches - unique_matches
