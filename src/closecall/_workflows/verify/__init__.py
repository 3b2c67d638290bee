"""`verify`: search for an input at which a kernel is wrong."""
