"""Base classes for settings dataclasses, whose fields are the keys of `--set`."""

from dataclasses import dataclass, fields

from wsitool.errors import check_option

# Each pseudoinverse iteration triples the rounding error. With more, the error exceeds the result.
MAX_INVERSE_ITERATIONS = 10


def check_setting(settings: object, name: str, is_valid: bool, expected: str) -> None:
    """Unless `is_valid`, raise a `UsageError` with the name and the value of the setting."""
    check_option(is_valid, f"{name} must be {expected}, got {getattr(settings, name)}")


@dataclass(frozen=True)
class ArchitectureSettings:
    """Validates the fields of its subclasses by their types and names."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            name, value = setting.name, getattr(self, setting.name)
            check_setting(self, name, setting.type is not int or value >= 1, "at least 1")
            if name.endswith("dropout"):
                check_setting(self, name, 0 <= value < 1, "at least 0 and below 1")
            if name == "inverse_iterations":
                limit = MAX_INVERSE_ITERATIONS
                check_setting(self, name, value <= limit, f"at most {limit}")
            if name.endswith("width") and (heads := getattr(self, "heads", None)):
                check_setting(self, name, value % heads == 0, f"a multiple of heads ({heads})")


@dataclass(frozen=True)
class WidthSettings(ArchitectureSettings):
    width: int = 512
