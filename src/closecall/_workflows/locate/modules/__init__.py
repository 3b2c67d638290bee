"""Find the submodule, and then the op, at which one model departs from another."""
