"""The steps of `judge_gradients`."""
