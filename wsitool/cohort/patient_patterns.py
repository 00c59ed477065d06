"""`--patient-pattern`: extraction of patient ids from slide ids, and detection of such patterns.

A stem is a prefix of a slide id that may identify the patient, such as `P012` in `P012_A1`.
"""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping

from wsitool.artifacts.names import normalize_key
from wsitool.errors import InputError, UsageError, check_option, format_truncated_list

NO_PATTERN = "none"  # each patient has one slide
PATIENT_WORD = re.compile(
    r"(?<![a-z])(patient|participant|subject|donor|case|pat|pt(?=[\W_]?\d\d))[\W_]?(?=\d)",
    re.IGNORECASE,
)
MAX_STEM_NUMBERS = 5  # the number of digit runs in the longest stem that is tried
MIN_SHARED_STEMS = 3
MANY_STEMS = 10  # exceeds a cohort's usual number of classes, sites or years
MAX_TYPICAL_SLIDES = 10  # slides per stem, if nothing else indicates that stems are patients
HASH_PATTERN = re.compile(r"(?=.*[a-f])[0-9a-f-]{12,}", re.IGNORECASE)
DATE_PATTERN = re.compile(r"\D*(19[89]\d|20[0-3]\d)(\D?\d\d){0,5}")
GROUP_STEM = re.compile(
    r"(.*[\W_])?(site|cent(er|re)|hospital|lab|scanner|batch|cohort|fold|class|grade|gleason|isup"
    r"|stage|type|group|plate|rack|tray|box|tma|run|year)[\W_]?\d+",
    re.IGNORECASE,
)


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile the value of `--patient-pattern`, which must have a capturing group."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        message = f"--patient-pattern {pattern} is not a regular expression: {error}"
        raise UsageError(message) from error
    check_option(
        compiled.groups > 0,
        f"--patient-pattern {pattern} needs parentheses around the patient id, as in "
        f"{shlex.quote(f'({pattern})')}",
    )
    return compiled


def extract_patients(pattern: str, slides: Collection[str]) -> dict[str, str]:
    """Return the patient id of each of `slides` that `pattern` matches."""
    compiled = compile_pattern(pattern)
    return {slide: match[1] for slide in slides if (match := compiled.search(slide)) and match[1]}


def check_shared_stems(values_by_slide: Mapping[str, Collection[str | None]]) -> None:
    """Raise InputError, suggesting a `--patient-pattern`, if slide ids share patient id stems.

    `values_by_slide` has each slide's table values. A stem that equals one of those values is
    probably a class or a site, and not a patient id.
    """
    if not (pattern := propose_pattern(values_by_slide)):
        return
    patients = extract_patients(pattern, values_by_slide)
    example = Counter(patients.values()).most_common(1)[0][0]
    slides = [slide for slide, patient in patients.items() if patient == example]
    raise InputError(
        f"the table names no patients, but slides such as {format_truncated_list(slides, 2)} share "
        f"the stem {example}, and one patient's slides must stay together. Give --patient-pattern "
        f"{shlex.quote(pattern)} to group the {len(patients)} slides into "
        f"{len(set(map(normalize_key, patients.values())))} patients, or name a column with "
        f"--patient-column, or give --patient-pattern {NO_PATTERN} if each patient has one slide"
    )


def propose_pattern(values_by_slide: Mapping[str, Collection[str | None]]) -> str | None:
    """Return a regex that captures the shortest stem that appears to be a patient id, or None."""
    slides = [slide for slide in values_by_slide if not HASH_PATTERN.fullmatch(slide)]
    for stem_pattern, has_patient_word in _iter_stem_patterns(slides):
        compiled, suffixes = re.compile(stem_pattern), defaultdict(list)
        for slide in slides:
            if match := compiled.match(slide):
                stem = normalize_key(match[0])
                if has_patient_word or not _is_category(stem, values_by_slide[slide]):
                    suffixes[stem].append(slide[match.end() :])
        if _are_patients(suffixes, has_patient_word):
            matches_all = all(map(compiled.match, values_by_slide))
            return f"^({stem_pattern})" if matches_all else f"^({stem_pattern}|.+)"
    # The patient may also follow a slide number or a stain: `slide7_patient3`.
    if word := _find_patient_word(slides):
        patients = extract_patients(pattern := rf"({word}\d+)", values_by_slide)
        prefixes = {slide.partition(patient)[0] for slide, patient in patients.items()}
        patient_count = len(set(patients.values()))
        if (
            len(values_by_slide) == len(patients) > patient_count > 1
            and len(prefixes) > patient_count
        ):
            return pattern
    return None


def _find_patient_word(slides: Collection[str]) -> str | None:
    """Return the most common match of PATIENT_WORD in `slides`, escaped for use in a regex."""
    spellings = Counter(match[0] for slide in slides if (match := PATIENT_WORD.search(slide)))
    return next((re.escape(spelling) for spelling, _ in spellings.most_common(1)), None)


def _iter_stem_patterns(slides: Collection[str]) -> Iterator[tuple[str, bool]]:
    """Yield each candidate stem regex, and whether it contains a match of PATIENT_WORD."""
    if word := _find_patient_word(slides):
        is_prefix = all(re.match(word, slide) for slide in slides if re.search(word, slide))
        yield rf"{'' if is_prefix else '.*?'}{word}\d+", True
    for number_count in range(MAX_STEM_NUMBERS):
        yield r"\D*\d+" + r"\D+\d+" * number_count, False
    yield r"[^\W\d_]+(?=[\W_]|$)", False


def _is_category(stem: str, values: Collection[str | None]) -> bool:
    keys = {normalize_key(value) for value in values if value}
    return bool(DATE_PATTERN.fullmatch(stem) or GROUP_STEM.fullmatch(stem)) or (
        stem in keys and not stem.isdecimal()
    )


def _are_patients(suffixes: Mapping[str, list[str]], has_patient_word: bool) -> bool:
    """Return whether the keys of `suffixes` appear to be patient ids.

    `suffixes` maps each stem to the remainders of the slide ids that start with that stem.
    """
    shared_stems = {stem: group for stem, group in suffixes.items() if len(group) > 1}
    if has_patient_word:
        return bool(shared_stems) and len(suffixes) > 1
    if len(shared_stems) < MIN_SHARED_STEMS:
        return False
    shared_count, slide_count = (
        sum(map(len, groups.values())) for groups in (shared_stems, suffixes)
    )
    group_size, has_many_stems = shared_count / len(shared_stems), len(suffixes) >= MANY_STEMS
    # Suffixes such as block or stain names recur across patients; serial numbers are unique.
    stem_counts = Counter(suffix for group in suffixes.values() for suffix in set(group))
    recurring_count = sum(
        stem_counts[suffix] > 1 for group in shared_stems.values() for suffix in group
    )
    do_suffixes_recur = 2 * recurring_count >= shared_count
    if not any(stem[-1].isdecimal() for stem in shared_stems):
        return has_many_stems and do_suffixes_recur and group_size <= MAX_TYPICAL_SLIDES
    has_serial_numbers = all(re.search(r"\d{3}$|^p\W?\d+$", stem) for stem in shared_stems)
    if do_suffixes_recur:
        return has_serial_numbers or has_many_stems or group_size <= len(suffixes)
    is_mostly_shared = 2 * shared_count >= slide_count
    return (
        has_serial_numbers
        and is_mostly_shared
        and has_many_stems
        and group_size <= MAX_TYPICAL_SLIDES
    )
