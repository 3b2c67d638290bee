"""Verdicts as one self-contained HTML page, with pictures of the errors. No torch."""
