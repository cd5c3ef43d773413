"""Importing transformers, which both sides need, without what it would drag in."""

import sys
from functools import cache


@cache
def import_transformers_without_torch() -> None:
    """Wherever torch is installed, it would take seconds and 500 MB for nothing."""
    if "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        from transformers.utils.import_utils import is_torch_available

        is_torch_available()  # it remembers the answer
    finally:
        del sys.modules["torch"]  # other libraries expect a module there, or nothing
