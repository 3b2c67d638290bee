"""Turn a failing program into a saved case, with a script that shows it."""

from .dry_run import COMPILER
from .saving import save_case

__all__ = ["COMPILER", "save_case"]
