"""`pytest --closecall`."""
