"""Writing output files atomically, with an ownership check and a manifest entry."""

import io
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wsitool.artifacts.ownership import move_outputs
from wsitool.errors import InputError, WsitoolError
from wsitool.utils.files import replace_atomically

if TYPE_CHECKING:
    from PIL.Image import Image


def write_atomically(path: Path) -> AbstractContextManager[Path]:
    """Yield a temporary path that is renamed to `path` if the block succeeds.

    Raises `OutputConflictError` if `path` holds a file that wsitool may not replace.
    """
    return replace_atomically(path, lambda temp_path, _: move_outputs({path: temp_path}))


def write_bytes(path: Path, content: bytes) -> None:
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(content)


def write_image(path: Path, image: Image, image_format: str, **options: Any) -> None:
    """Encode `image` in memory and then write it: Pillow ignores a short write to a JPEG file."""
    image.save(content := io.BytesIO(), image_format, **options)
    write_bytes(path, content.getvalue())


def write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps(content, indent=2, ensure_ascii=False)
    write_bytes(path, text.encode(errors="replace") + b"\n")  # a path need not be valid UTF-8


def wrap_read_errors(path: Path) -> AbstractContextManager[None]:
    """Convert a library's exception about wsitool's file at `path` to an `InputError`."""
    return wrap_errors(f"{path} is damaged or was not written by wsitool", "; make it again")


@contextmanager
def wrap_errors(problem: str, hint: str = "") -> Iterator[None]:
    """Re-raise a library's exception as `InputError("{problem} ({type}: {cause}){hint}")`."""
    try:
        yield
    except WsitoolError, MemoryError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(f"{problem} ({type(error).__name__}: {cause}){hint}") from error
