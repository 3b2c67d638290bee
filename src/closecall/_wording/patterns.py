"""What a pattern in two arrays says."""
