"""Turn a failing program into a saved case, with a script that shows it."""

from .material import save_case
from .plans import COMPILER

__all__ = ["COMPILER", "save_case"]
