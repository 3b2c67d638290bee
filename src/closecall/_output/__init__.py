"""Verdicts as tables, JSON, pages and folders."""
