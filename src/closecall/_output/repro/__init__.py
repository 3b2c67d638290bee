"""Turn a failing program into a saved case, with a script that shows it."""
