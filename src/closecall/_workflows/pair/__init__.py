"""Judge the two sides of a comparison that a test made."""
