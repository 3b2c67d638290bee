"""`pytest --closecall`."""

CHILD = "closecall-child"  # the name of a plugin that only the process for second runs has
