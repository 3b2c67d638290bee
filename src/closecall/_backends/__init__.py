"""Compilers and runtimes, each as a function from a callable to a callable."""
