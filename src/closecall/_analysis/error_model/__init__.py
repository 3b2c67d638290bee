"""Replay a program exactly and with injected rounding, and measure outputs against that."""
