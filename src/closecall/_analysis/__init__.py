"""The steps of `judge`."""
