"""Arrays from any library or file, of any size. NumPy only."""
