"""Run a test again while recording it, and catch what it compares."""
