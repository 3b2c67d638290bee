"""The second stage: an output's error, in units of what rounding may give."""
