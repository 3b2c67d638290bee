"""Run the user's code in isolation, and record its ops."""
