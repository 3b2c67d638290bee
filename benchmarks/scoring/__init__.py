"""What the benchmark scripts are built from."""
