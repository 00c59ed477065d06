"""The reader-independent representation of an open slide file."""

from collections.abc import Callable
from dataclasses import dataclass

from wsitool.errors import InputError
from wsitool.slides.identity import Box
from wsitool.slides.level import Level

MAX_DECODED_PIXELS = 250_000_000  # the limit for one stored block, which is decoded as a whole
TRUNCATED_FILE_MESSAGE = "the file is truncated; copy it again"


class UnsupportedFormatError(InputError):
    """The file appears to be intact, but no reader supports its format."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]}; convert this unsupported file to OME-TIFF, with the scanner's "
            "software or with bioformats2raw and raw2ometiff"
        )


@dataclass(frozen=True)
class Pyramid:
    vendor: str
    reader: str
    levels: list[Level]
    downsamples: list[float]
    close: Callable[[], None]
    mpp: tuple[float, float] | None = None  # (x, y) from the file's metadata, not validated
    bounds: Box | None = None
    description: str = ""
    has_icc_profile: bool = False
    orientation: int = 1  # the Orientation tag, already applied to `levels` and `mpp`
