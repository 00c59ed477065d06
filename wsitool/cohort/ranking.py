"""A seeded order of patients that does not depend on which other patients are in the cohort."""

import hashlib
from collections import Counter
from collections.abc import Sequence

from wsitool.cohort.labels import SlideRecord


def hash_to_fraction(salt: str, name: str) -> float:
    """Return a uniform pseudo-random number in [0, 1) that `salt` and `name` determine."""
    content = f"{salt}/{name.casefold()}".encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(content, digest_size=6).digest()) / 2**48


def rank_patients(rows: Sequence[SlideRecord], salt: str) -> dict[str, list[str]]:
    """Return each stratum's patients, ordered by the hash of `salt` and their id.

    A patient with slides of several strata is listed under the rarest of them. Patients whose
    regions share a slide are listed as one, by their `sampling_unit`.
    """
    pairs = {(row.sampling_unit, row.stratum) for row in rows}
    stratum_sizes = Counter(stratum for _, stratum in pairs)
    stratum_by_patient: dict[str, str] = {}
    for patient, stratum in sorted(
        pairs, key=lambda pair: (stratum_sizes[pair[1]], pair[1], pair[0])
    ):
        stratum_by_patient.setdefault(patient, stratum)
    patients_by_stratum: dict[str, list[str]] = {}
    for patient in sorted(stratum_by_patient, key=lambda patient: hash_to_fraction(salt, patient)):
        patients_by_stratum.setdefault(stratum_by_patient[patient], []).append(patient)
    return patients_by_stratum
