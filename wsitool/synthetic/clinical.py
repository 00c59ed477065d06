"""A synthetic clinical table, whose outcomes depend on the lesion grade of each generated slide."""

import numpy as np

from wsitool.synthetic.tissue import PATTERNS

CLINICAL_COLUMNS = "slide_id", "patient_id", "label", "time_months", "event", "score", "age", "site"
SITES = "north", "south"
MEDIAN_MONTHS = 90  # median survival without a lesion, at the mean age
MEAN_AGE = 65


def generate_clinical_row(index: int) -> dict[str, str]:
    """Generate the clinical table's row for slide `index`, with `index` as the random seed.

    A higher grade and a higher age both shorten the survival time.
    """
    rng = np.random.default_rng(index)
    grade = index % len(PATTERNS)
    age = round(rng.normal(MEAN_AGE, 8))
    event_time = MEDIAN_MONTHS * np.exp(-grade - (age - MEAN_AGE) / 25 + rng.normal(0, 0.3))
    censoring_time = rng.uniform(24, 120)
    values = (
        f"sample-{index:03}",
        f"patient-{index:03}",
        list(PATTERNS)[grade],
        f"{min(event_time, censoring_time):.1f}",
        str(int(event_time <= censoring_time)),
        f"{10 + 20 * grade + rng.normal(0, 3):.1f}",
        str(age),
        SITES[index % len(SITES)],
    )
    return dict(zip(CLINICAL_COLUMNS, values, strict=True))
