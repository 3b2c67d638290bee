"""Arrays from the files that people save."""
