"""Where and how two arrays differ. NumPy only."""
