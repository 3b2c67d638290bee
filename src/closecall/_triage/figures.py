"""The figures in one assertion message."""

from .parsers import read_message


def figures_in(text: str) -> dict[str, float]:
    """Those of mismatched, total, max_abs, max_rel, atol and rtol that the message prints."""
    figures = read_message(text).figures
    return {name: value if type(value) is int else float(value) for name, value in figures.items()}
