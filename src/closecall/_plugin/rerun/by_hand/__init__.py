"""Comparisons that a test writes by hand, found by data flow.

`steps` logs the statements that run. `terms` makes a graph of the values behind an assertion,
which can be run again on other arrays. `conditions` reads what was asserted, and `search` looks
for the two arrays whose agreement that measures.
"""
