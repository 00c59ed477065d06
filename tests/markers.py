"""Selection of the cases of a parametrized test that run by default."""

import pytest


def mark_benchmarks(cases, default_cases):
    """Return `cases` for `parametrize`, with the `benchmark` marker unless in `default_cases`."""
    assert all(case in cases for case in default_cases)
    return [
        pytest.param(
            *case if isinstance(case, tuple) else (case,),
            marks=() if case in default_cases else pytest.mark.benchmark,
        )
        for case in cases
    ]
