"""Find the submodule or the op that is at fault in a model."""
