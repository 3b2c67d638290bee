"""From one example to other inputs that are just as valid."""
