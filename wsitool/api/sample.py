"""`wsitool.sample`: generate a small labeled cohort of synthetic slides."""

import csv
from contextlib import suppress
from pathlib import Path

import numpy as np

from wsitool.api.wrapper import wrap_command
from wsitool.artifacts.files import write_atomically, write_bytes, write_json
from wsitool.artifacts.ownership import adopt_output, check_outputs, is_listed
from wsitool.errors import InputError, check_option
from wsitool.options import commands
from wsitool.slides.identity import SYNTHETIC_MARKER
from wsitool.slides.slide import Slide
from wsitool.synthetic.clinical import CLINICAL_COLUMNS, generate_clinical_row
from wsitool.synthetic.pyramid import write_pyramid
from wsitool.synthetic.tissue import MPP, Vertices, draw_biopsy
from wsitool.utils.zarr_stores import check_outside_stores

MAX_SLIDE_COUNT = 1000


@wrap_command(commands.Sample)
def sample(options: commands.Sample) -> list[Path]:
    directory, slide_count, seed = options.out, options.slides, options.seed
    check_option(
        1 <= slide_count <= MAX_SLIDE_COUNT,
        f"--slides must be between 1 and {MAX_SLIDE_COUNT}, got {slide_count}",
    )
    check_option(seed >= 0, f"--seed must be at least 0, got {seed}")
    check_outside_stores(directory, "the directory")
    rows = [generate_clinical_row(index) for index in range(slide_count)]
    paths = [directory / "slides" / f"{row['slide_id']}.tiff" for row in rows]
    labels_path = directory / "labels.csv"
    annotation_paths = {path: directory / "lesions" / f"{path.stem}.geojson" for path in paths}
    description = f"{SYNTHETIC_MARKER}, seed {seed}"
    pending_paths = {
        path: annotation_path
        for path, annotation_path in annotation_paths.items()
        if _read_description(path) != description or not annotation_path.exists()
    }
    is_unlisted = labels_path.is_file() and not is_listed(labels_path)
    if is_unlisted and _has_only_sample_values(labels_path):
        adopt_output(labels_path)
    check_outputs([labels_path, *pending_paths, *pending_paths.values()])
    with options.progress.task("sample", slide_count, "slides") as advance:
        for index, path in enumerate(paths):
            if annotation_path := pending_paths.get(path):
                rng = np.random.default_rng([seed, index])
                image, lesion = draw_biopsy(rows[index]["label"], rng)
                write_json(annotation_path, _to_geojson(lesion))
                with write_atomically(path) as temp_path:
                    write_pyramid(temp_path, image, MPP, description)
            options.progress.finished(path)
            advance(1)
    lines = CLINICAL_COLUMNS, *(row.values() for row in rows)
    write_bytes(labels_path, "".join(",".join(line) + "\n" for line in lines).encode())
    return paths


def _has_only_sample_values(labels_path: Path) -> bool:
    """Return whether the table has only generated values, so that replacing it loses no data."""
    rows = list(csv.DictReader(labels_path.read_text("latin-1").splitlines()))
    return bool(rows) and all(
        row.items() <= generate_clinical_row(index).items() for index, row in enumerate(rows)
    )


def _read_description(path: Path) -> str | None:
    """Return the description of the sample slide at `path`, if there is one."""
    if not path.exists():
        return None
    with suppress(InputError), Slide(path) as slide:
        if slide.is_synthetic:
            return slide.pyramid.description
    return None


def _to_geojson(lesion: Vertices | None) -> dict[str, object]:
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [[*ring, ring[0]]]},
            "properties": {"objectType": "annotation", "classification": {"name": "Tumor"}},
        }
        for ring in filter(None, [lesion])
    ]
    return {"type": "FeatureCollection", "features": features}
