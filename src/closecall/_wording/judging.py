"""What `judge` can say."""
