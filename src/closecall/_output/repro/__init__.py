"""Turn a failing program into a saved case, with a script that shows it."""

from .calls import judge_and_save, save_case

__all__ = ["judge_and_save", "save_case"]
