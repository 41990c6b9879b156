"""Detecting framework callers whose interfaces do not identify them."""

import inspect
import sys


def is_called_from(module_prefix: str, function_name: str) -> bool:
    """Return whether the current thread is inside a function of a module with this prefix."""
    if module_prefix.partition(".")[0] not in sys.modules:
        return False
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_named = frame.f_code.co_name == function_name
        if is_named and frame.f_globals.get("__name__", "").startswith(module_prefix):
            return True
    return False
