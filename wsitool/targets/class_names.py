"""Mapping of labels to classes: plain names, or prostate grades in pathology report notation."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, get_args

from wsitool.artifacts.names import normalize_key
from wsitool.errors import InputError, UsageError, check_option, format_truncated_list
from wsitool.options.groups import ClassScheme, to_list

BENIGN = re.compile(r"benign|no(n[ -]?| )(cancer(ous)?|tumou?r|malignan(t|cy))")
# NO_LESION means benign only if another label matches LESION, since a tumor may be ER-negative.
NO_LESION = re.compile(r"negative|neg|normal")
LESION = re.compile(r"tumou?r|cancer|carcinoma|malignan|lesion|metasta|dysplas|neoplas|.grade")
GLEASON_SCORE = re.compile(
    r"(?:gleason(?: score)?|gs)?[ :]*(?:(?P<before>\d+) ?[=(] ?)?"
    r"g?(?P<first>[0-5]) ?\+ ?g?(?P<second>[0-5])\)?(?: ?= ?(?P<after>\d+))?[ab]?"
    r"(?:[ ,;(]+(?:isup|gg|grade|group| )+(?P<group>[0-5])\)?)?"
)
GRADE_GROUP = re.compile(
    r"(?:isup|gg|(?:gleason[ _-])?grade[ _-]?group)(?:[ :_-]|grade|group|gg)*([0-5])"
)
GLEASON_SUM = re.compile(r"(gleason(?: score)?|gs)?[ :]*(\d+)(?:[.,]0+)?([ab]?)")
RISK_LEVEL = re.compile(r"(low|high)(?:[ _-]grade)?")
GRADE_GROUP_BY_SUM = {"0": 0, "6": 1, "7a": 2, "7b": 3, "8": 4, "9": 5, "10": 5}
SCREEN_CLASSES = ["benign", "cancer"]
GRADE3 = ("benign", "low", "low", "high", "high", "high")  # by ISUP grade group
ISUP = ("benign", "isup1", "isup2", "isup3", "isup4", "isup5")
POSITIVE = re.compile(r"1|1:.*|yes|y|true|pos(itive)?|mut(ant|ated)?|msi(-?h)?|high|present|\+")
NEGATIVE = re.compile(
    r"(.*[\W_])?(neg(ative)?|wt|wild.?type|mss|absent|alive|living|free)|(no|non|not)[\W_].*|.*-"
)


class ClassMapping(NamedTuple):
    class_by_label: dict[str, str]
    order: tuple[str, ...]  # the benign class first, if there is one; grades in ascending order
    benign: str | None
    is_ordinal: bool  # if so, `order` may include grades that no label has


def find_classes(
    labels: Iterable[str], scheme: ClassScheme | None, benign: str | None
) -> ClassMapping:
    """Map `labels` to classes, by the options --classes (`scheme`) and --benign.

    If `scheme` is None, all labels are parsed as prostate grades if at least one is a Gleason
    score or an explicit grade group such as `ISUP 2`.
    """
    check_option(scheme in (None, *get_args(ClassScheme)), f"unknown --classes {scheme!r}")
    keys = {label: normalize_key(label) for label in sorted(set(labels))}
    declared_benign_labels = [
        label for label, key in keys.items() if benign and key == normalize_key(benign)
    ]
    if benign and not declared_benign_labels:
        raise UsageError(
            f"--benign {benign} is not among the labels: {format_truncated_list(keys)}"
        )
    has_grades = any(map(_is_grade, keys.values())) if scheme is None else scheme != "names"
    has_lesions = scheme is None and any(map(LESION.search, keys.values()))
    benign_labels = declared_benign_labels + _find_benign_labels(keys, has_grades or has_lesions)
    if not has_grades:
        return _map_by_name(
            keys, benign_labels[0] if declared_benign_labels or len(benign_labels) == 1 else None
        )

    names = ISUP if scheme == "isup" else GRADE3
    numbers = {int(m[2]) for key in keys.values() if (m := GLEASON_SUM.fullmatch(key)) and not m[1]}
    # The numbers 1 to 5 mean grade groups only if --classes is given and no number exceeds 5.
    allow_bare_groups = scheme is not None and max(numbers, default=0) <= 5
    class_by_label = dict.fromkeys(keys, names[0])
    for label in (label for label in keys if label not in benign_labels):
        class_by_label[label] = names[_parse_grade_group(label, allow_bare_groups, names is GRADE3)]
    benign = "benign" if "benign" in class_by_label.values() else None
    return ClassMapping(class_by_label, tuple(dict.fromkeys(names)), benign, is_ordinal=True)


def parse_merge_options(options: str | Sequence[str]) -> dict[str, str]:
    """Parse `--merge OLD=NEW` into the new name for each old label's normalized key."""
    pairs = [text.partition("=") for text in to_list(options)]
    check_option(all(map(all, pairs)), f"--merge takes OLD=NEW, such as READ=COAD; got {options}")
    new_names = {normalize_key(old): new.strip() for old, _, new in pairs}
    for new in new_names.values():
        final = new_names.get(normalize_key(new), new)
        check_option(final == new, f"--merge renames {new} again, to {final}; name the final class")
    return new_names


def infer_positive_index(classes: Sequence[str], default: int) -> int:
    """Return the index of the positive class among two `classes`, or `default` if it is unclear.

    A class is positive if only its name matches POSITIVE, or else if only the other class's name
    matches NEGATIVE.
    """
    keys = list(map(normalize_key, classes))
    for matches in (map(POSITIVE.fullmatch, keys), map(NEGATIVE.fullmatch, keys[::-1])):
        if len(indices := [index for index, match in enumerate(matches) if match]) == 1:
            return indices[0]
    return default


def find_benign_class(classes: Collection[str]) -> str | None:
    """Return the class whose name means benign, if there is exactly one."""
    keys = {name: normalize_key(name) for name in classes}
    names = _find_benign_labels(keys, any(map(LESION.search, keys.values())))
    return names[0] if len(names) == 1 else None


def _find_benign_labels(keys: dict[str, str], has_lesions: bool) -> list[str]:
    patterns = (BENIGN, NO_LESION) if has_lesions else (BENIGN,)
    return [label for pattern in patterns for label, key in keys.items() if pattern.fullmatch(key)]


def _is_grade(key: str) -> bool:
    """Return whether `key` is a Gleason score or a grade group.

    Gleason patterns 1 and 2 are obsolete, so `1+2` without a Gleason prefix is not a grade.
    """
    if score := GLEASON_SCORE.fullmatch(key):
        return key.startswith("g") or min(score.group("first", "second")) >= "3"
    return GRADE_GROUP.fullmatch(key) is not None


def _map_by_name(keys: dict[str, str], benign: str | None) -> ClassMapping:
    other_labels = [label for label in keys if label != benign]
    matches = (RISK_LEVEL.fullmatch(keys[label]) for label in other_labels)
    risk_levels = sorted(match[1] if match else "" for match in matches)
    if is_ordinal := benign is not None and risk_levels == ["high", "low"]:
        other_labels.sort(key=keys.__getitem__, reverse=True)
    order = (*filter(None, [benign]), *other_labels)
    return ClassMapping({label: label for label in keys}, order, benign, is_ordinal)


def _parse_grade_group(label: str, allow_bare_groups: bool, allow_risk_levels: bool) -> int:
    """Return the ISUP grade group of `label`, or 0 for benign."""
    key = normalize_key(label)
    if score := GLEASON_SCORE.fullmatch(key):
        first, second = int(score["first"]), int(score["second"])
        total = first + second
        sum_key = "7a" if (first, second) == (3, 4) else "7b" if total == 7 else str(total)
        group = GRADE_GROUP_BY_SUM.get(sum_key, 1)
        is_sum_wrong = any(int(text) != total for text in score.group("before", "after") if text)
        if (
            is_sum_wrong
            or score["group"] not in (None, str(group))
            or (first == 0) != (second == 0)
        ):
            raise InputError(f"the label {label!r} contradicts itself; correct it")
        return group
    if match := GRADE_GROUP.fullmatch(re.sub("^group", "gg", key)):  # also accepts "group 3"
        return int(match[1])
    if allow_risk_levels and (risk := RISK_LEVEL.fullmatch(key)):
        return GRADE3.index(risk[1])
    if number := GLEASON_SUM.fullmatch(key):
        prefix, value, letter = number.groups()
        if value + letter == "7":
            raise InputError(
                f"the label {label!r} is ambiguous: a Gleason sum of 7 is 3+4 (low) or 4+3 (high); "
                "write the two patterns, or give --classes names"
            )
        if value + letter in GRADE_GROUP_BY_SUM:
            return GRADE_GROUP_BY_SUM[value + letter]
        if not prefix and not letter and int(value) <= 5:
            if allow_bare_groups:
                return int(value)
            raise InputError(
                f"the label {label!r} could be a grade group or a Gleason number; write it as "
                f"'ISUP {value}', or give --classes grade3 or isup for a column of grade groups"
            )
    raise InputError(
        f"the label {label!r} is not a Gleason score or grade group; correct it, name it with "
        "--benign, or give --classes names to use the labels as they are"
    )
