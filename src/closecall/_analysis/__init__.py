"""Decide whether rounding explains one result of one program. Start at `pipeline`."""
