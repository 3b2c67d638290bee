"""Concrete faults to replay, one family a module."""
