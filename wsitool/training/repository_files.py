"""The files that a model directory may share with a user's repository: README.md and .gitignore."""

import logging
import os
import re
from pathlib import Path

from wsitool.artifacts import manifest
from wsitool.artifacts.files import write_bytes
from wsitool.artifacts.model import RUN_DIRECTORY
from wsitool.artifacts.ownership import adopt_output
from wsitool.utils.files import write_without_manifest

log = logging.getLogger(__name__)

GENERATED_SECTION = re.compile(rb"<!-- wsitool rewrites.*<!-- end of wsitool's part -->", re.DOTALL)


def update_readme(model_directory: Path, card: bytes) -> None:
    """Write `card` to README.md. If the file exists, replace only its generated section.

    If that section is missing or was edited by the user, keep the file and log a warning.
    """
    path, section = model_directory / "README.md", GENERATED_SECTION.findall(card)[0]
    if os.path.lexists(path):
        existing = path.read_bytes() if path.is_file() else b""
        if not _has_unedited_section(path, existing):
            log.warning(
                "%s was not written by wsitool, or its generated section was edited, so it is kept "
                "and may describe another model; move it to get a new model card",
                path,
            )
            return
        adopt_output(path)
        card = GENERATED_SECTION.sub(lambda _: section, existing)
    manifest.append_entries([manifest.make_entry(path, section)])
    write_bytes(path, card)


def _has_unedited_section(path: Path, card: bytes) -> bool:
    """Return whether `card` has a generated section whose hash the manifest lists for `path`.

    If the manifest has no hash for `path`, any generated section counts as unedited.
    """
    if (match := GENERATED_SECTION.search(card)) is None:
        return False
    entry = manifest.make_entry(path, match[0])
    content_hashes = manifest.read_content_hashes(entry)
    return not content_hashes or entry.content_hash in content_hashes


def ignore_run_directory(model_directory: Path) -> None:
    """Exclude `run/` from Git and `hf upload`, which reads only the top directory's .gitignore."""
    path, rule = model_directory / ".gitignore", f"{RUN_DIRECTORY}/"
    if _create_file(path, f"{rule}\n") or rule in path.read_text(errors="replace").splitlines():
        return
    if (model_directory / RUN_DIRECTORY).is_dir():
        _create_file(model_directory / RUN_DIRECTORY / ".gitignore", "*\n")
    log.warning(
        "%s was not written by wsitool, so it is kept; add the line %s to it before you upload the "
        "model, because that directory names slides and patients",
        path,
        rule,
    )


def _create_file(path: Path, text: str) -> bool:
    """Write `text` to `path` unless `path` exists, and return whether the file was created.

    wsitool never replaces the file, so the file is not recorded in the manifest of outputs.
    """
    if is_new := not os.path.lexists(path):
        write_without_manifest(path, text.encode())
    return is_new
