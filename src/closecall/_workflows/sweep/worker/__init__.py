"""The process in which samples are made, run and judged. It may die at any moment."""
