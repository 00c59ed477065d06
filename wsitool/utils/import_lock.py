"""A global lock that allows only one import at a time while wsitool's threads run.

wsitool and its libraries import modules on first use, which may be on any thread. Python locks each
module separately, so two threads that import different modules of one package can get a partially
initialized module or a `_DeadlockError`.
"""

import importlib
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

# `import` and `import_module` both call `_bootstrap._find_and_load` for a module not yet loaded.
_bootstrap: Any = importlib.import_module("importlib._bootstrap")
_find_and_load = _bootstrap._find_and_load
_IMPORT_LOCK, _COUNT_LOCK = threading.Lock(), threading.Lock()
_active_count = 0


def _load_with_lock(*arguments: Any) -> Any:
    # A nested import must not wait for `_IMPORT_LOCK`, or it could deadlock. Its thread either
    # holds that lock already, or began the outer import before `serialize_imports` was entered and
    # holds per-module locks that the owner of `_IMPORT_LOCK` may be waiting for.
    frames = traceback.walk_stack(sys._getframe())
    is_nested = any(frame.f_code is _find_and_load.__code__ for frame, _ in frames)
    with nullcontext() if is_nested else _IMPORT_LOCK:
        return _find_and_load(*arguments)


@contextmanager
def serialize_imports() -> Iterator[None]:
    """Make every thread hold `_IMPORT_LOCK` while it loads a module that is not yet imported.

    `with` blocks may overlap. Normal importing is restored when the last block exits.
    """
    global _active_count
    with _COUNT_LOCK:
        _active_count += 1
        _bootstrap._find_and_load = _load_with_lock
    try:
        yield
    finally:
        with _COUNT_LOCK:
            _active_count -= 1
            if not _active_count:
                _bootstrap._find_and_load = _find_and_load
