"""Arrays from any library or file, nested or not. NumPy only."""
