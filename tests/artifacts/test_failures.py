import json
from pathlib import Path

import pytest

from wsitool.artifacts.failures import (
    Failure,
    FailureCode,
    get_failure_path,
    read_failure,
    write_failure,
)
from wsitool.artifacts.kinds import Kind


@pytest.mark.parametrize("code", FailureCode)
def test_failure_code_is_stored(code):
    failure = Failure("a", "a.tif", "any text", code=code)
    write_failure(Path(), Kind.MASK, failure)
    assert read_failure(get_failure_path(Path(), "a", Kind.MASK)) == failure


@pytest.mark.parametrize(
    ("cause", "code"),
    [
        ("it ended the process that was working on it, by running", FailureCode.WORKER_DIED),
        ("the file is empty", FailureCode.ERROR),
    ],
)
def test_record_without_code_is_migrated(cause, code):
    record = {"slide_id": "a", "input": "a.tif", "cause": cause, "spared": True}
    (path := Path("a.mask.failed.json")).write_text(json.dumps(record))
    assert read_failure(path) == Failure("a", "a.tif", cause, True, code)


@pytest.mark.parametrize("content", ["", "[]", '{"cause": 1}', '{"slide_id": "a"}'])
def test_invalid_record_is_ignored(content):
    (path := Path("a.mask.failed.json")).write_text(content)
    assert read_failure(path) is None
