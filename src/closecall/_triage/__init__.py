"""Failures as logs print them, and what their numbers allow one to say."""
