"""Many verdicts together: their groups, and the forms in which they are written."""
