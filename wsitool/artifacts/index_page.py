"""Writing a report's `index.html`, which replaces only a page from the same template."""

import logging
from pathlib import Path
from typing import Any

from wsitool.artifacts.files import write_bytes

log = logging.getLogger(__name__)

INDEX_FILE = "index.html"


def write_index_page(directory: Path, template_name: str, **content: Any) -> None:
    """Render `template_name` with `content`, and write the page to `directory/index.html`.

    If that file exists and was not rendered from the same template, keep it and log a warning.
    """
    from wsitool.utils.templating import get_template  # every command imports this module

    path = directory / INDEX_FILE
    generator_tag = f'<meta name="generator" content="wsitool {Path(template_name).stem}">'
    if path.exists() and generator_tag.encode() not in path.read_bytes():
        log.warning("%s is a different page, so it is kept; move it, or choose another -o", path)
        return
    page = get_template(template_name).render(generator_tag=generator_tag, **content)
    write_bytes(path, page.encode(errors="replace"))  # a file name need not be valid UTF-8
