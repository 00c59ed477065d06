"""Parsing of an event column: which values mean an event, and which mean censoring."""

import logging
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from itertools import filterfalse
from typing import NamedTuple

import numpy as np

from wsitool.artifacts.names import normalize_key
from wsitool.errors import InputError, UsageError, check_option, format_truncated_list
from wsitool.options.groups import LabelTable, StringOrSequence, to_list
from wsitool.targets.base import ColumnValues, Floats
from wsitool.targets.numbers import format_missing_value_option

log = logging.getLogger(__name__)

TRUE_VALUES = {"0": "1", "false": "true", "no": "yes", "n": "y"}  # keyed by their false value
NUMBER_AND_WORD_PATTERN = re.compile(r"([01]) ?: ?(.*)")  # such as cBioPortal's 1:DECEASED
DEATH = re.compile(r"dead|deceased|died|death")
RECURRENCE = r"(relapsed?|recurr(ed|ence)|progress(ed|ion))"
EVENT = re.compile(rf"{DEATH.pattern}|event|uncensored|{RECURRENCE}(/{RECURRENCE})?")
NO_EVENT = re.compile(
    rf"alive|living|censored|(disease|event|{RECURRENCE}) ?free|(no|not) (event|{RECURRENCE})"
)
CENSORING_HEADER = re.compile(
    r"cens|cnsr|alive|living|surviv(ed|or)|free(?![\W_]*(surv|interval|status|event))"
    r"|(?<![a-z])(no|non|not|without|ned|lost)(?![a-z])",
    re.IGNORECASE,
)


class EventCoding(NamedTuple):
    """The coding of an event column. Without `event_values`, only unambiguous values are valid."""

    is_censoring: bool = False  # whether 1 means censored
    event_values: Sequence[str] = ()
    censored_values: Sequence[str] = ()


def check_event_values(values_by_header: Mapping[str, ColumnValues], table: LabelTable) -> None:
    """Raise UsageError if an `--event-value` matches no row, since a typo would censor events."""
    unused_options = set(options := to_list(table.event_value))
    for header, values in values_by_header.items():
        keys = _get_normalized_values(values)
        for option in options:
            if event_keys := set(_parse_event_values(header, keys, option)):
                unused_options.discard(option)
            if event_keys - keys:
                texts = set(filter(None, values))
                raise UsageError(
                    f"--event-value: no row has {format_truncated_list(event_keys - keys)} in "
                    f"{header}; its values are {format_truncated_list(texts, 30)}"
                )
    names = format_truncated_list(unused_options)
    check_option(not unused_options, f"--event-value {names} applies to no --event-column")


def find_event_coding(
    values: ColumnValues, header: str, table: LabelTable, stored: EventCoding
) -> EventCoding:
    """Return the coding of the event column `header`.

    `--event-value` takes precedence. Otherwise `stored`, the coding from training, is used; its
    value lists are dropped if none of their entries occurs in `values`.
    """
    keys = _get_normalized_values(values)
    if event_values := _parse_event_values(header, keys, table.event_value):
        if stored.is_censoring:
            raise UsageError("--event-value needs --event-column, not --censored-column")
        return EventCoding(False, event_values, sorted(keys - set(event_values)))
    stored_keys = {*stored.event_values, *stored.censored_values}
    if keys.isdisjoint(stored_keys):
        return EventCoding(stored.is_censoring)
    if new_keys := keys - stored_keys:
        examples = _format_event_options(
            header, sorted(keys & set(stored.event_values) or new_keys)
        )
        raise InputError(
            f"{header} has {format_truncated_list(new_keys)}, which the training table did not "
            f"have; name every value that means an event, such as {examples}"
        )
    return stored


def parse_events(values: ColumnValues, header: str, coding: EventCoding) -> Floats:
    """Return 1 for an event, 0 for censored, and NaN for a missing value."""
    texts = sorted(set(filter(None, values)))
    if coding.event_values:
        is_event = {text: normalize_key(text) in coding.event_values for text in texts}
    else:
        is_event = _interpret_values(texts, header, coding.is_censoring)
    events = np.array([is_event[text] if text else np.nan for text in values], np.float64)
    if texts:
        event_names = format_truncated_list(filter(is_event.get, texts)) or "nothing"
        censored_names = format_truncated_list(filterfalse(is_event.get, texts)) or "nothing"
        message = "%s: %s is an event (%d rows), and %s is censored"
        log.info(message, header, event_names, np.nansum(events), censored_names)
    return events


def _interpret_values(texts: Sequence[str], header: str, is_censoring: bool) -> dict[str, bool]:
    """Return whether each of `texts` is an event. Raise InputError if any is ambiguous."""
    meanings = {text: _interpret_value(text, header, is_censoring) for text in texts}
    event_texts = [text for text in texts if meanings[text]]
    ambiguous_texts = [text for text in texts if meanings[text] is None]
    likely_events = [text for text in ambiguous_texts if EVENT.match(_normalize_words(text))]
    candidates = event_texts or likely_events or texts[-1:]
    hint = (
        f"name the values that mean an event, such as {_format_event_options(header, candidates)}"
    )
    # A 1/2 coding is ambiguous: death is 2 in R's survival package, but often 1 in SPSS.
    if _get_normalized_values(texts) == {"1", "2"}:
        options = (_format_event_options(header, [value]) for value in "21")
        raise InputError(
            f"{header} has 1 and 2, of which either may mean the event; give {' or '.join(options)}"
        )
    if is_censoring:
        hint = f"replace --censored-column by --event-column and {hint}"
    if ambiguous_texts:
        option = format_missing_value_option(header, ambiguous_texts[0])
        raise InputError(
            f"{header} has {ambiguous_texts[0]!r}, whose meaning is uncertain (its values are "
            f"{format_truncated_list(texts, 30)}); write 1 for an event and 0 for censored, or "
            f"{hint}, or give {option} if it means no value"
        )
    if len(_get_normalized_values(texts)) > 1 and len(set(meanings.values())) == 1:
        meaning, names = "an event" if event_texts else "censored", format_truncated_list(texts)
        raise InputError(f"{header} has {names}, which would all mean {meaning}; {hint}")
    words = list(map(_normalize_words, event_texts))
    if any(map(DEATH.fullmatch, words)) and any(re.match(RECURRENCE, word) for word in words):
        raise InputError(f"{header} has both deaths and recurrences; {hint}")
    return {text: bool(meaning) for text, meaning in meanings.items()}


def _interpret_value(text: str, header: str, is_censoring: bool) -> bool | None:
    """Return whether `text` is an event, or None if its meaning is uncertain."""
    key = normalize_key(text)
    match = NUMBER_AND_WORD_PATTERN.fullmatch(key)
    words = _normalize_words(match[2] if match else key)
    meaning = True if EVENT.fullmatch(words) else False if NO_EVENT.fullmatch(words) else None
    digit = match[1] if match else key
    if digit not in (*TRUE_VALUES, *TRUE_VALUES.values()):
        return meaning
    is_event = (digit not in TRUE_VALUES) != is_censoring
    if meaning not in (None, is_event):
        raise InputError(
            f"{header} has {text!r}, whose number and word disagree; name the values that mean "
            "an event with --event-value"
        )
    if not is_censoring and meaning is None and CENSORING_HEADER.search(header):
        true_value = TRUE_VALUES.get(digit, digit)
        raise UsageError(
            f"the name {header} suggests that 1 means censored; if so, replace "
            f"--event-column by --censored-column {shlex.quote(header)}, and if {true_value} "
            f"means an event, add {_format_event_options(header, [true_value])}"
        )
    return is_event


def _parse_event_values(header: str, keys: Collection[str], options: StringOrSequence) -> list[str]:
    """Return the keys of the `--event-value` options that apply to the column `header`."""
    event_keys: set[str] = set()
    for option in to_list(options):
        column, equals, text = option.partition("=")
        if not equals or normalize_key(option) in keys:
            text = option
        elif normalize_key(column) != normalize_key(header):
            continue
        parts = [text] if normalize_key(text) in keys else text.split(",")
        event_keys.update(map(normalize_key, parts))
    return sorted(event_keys)


def _get_normalized_values(values: ColumnValues) -> set[str]:
    return {normalize_key(text) for text in set(values) if text}


def _normalize_words(text: str) -> str:
    return re.sub(r"[-_ ]+", " ", normalize_key(text))


def _format_event_options(header: str, values: Sequence[str]) -> str:
    return " ".join(f"--event-value {shlex.quote(f'{header}={value}')}" for value in values[:10])
