"""`closecall verify`: from a benchmark's task and a candidate's file to a search."""
