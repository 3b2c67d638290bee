"""Where and how two arrays differ. NumPy only.

A `Difference` is two arrays and the sigma of each element. `values`, `relations` and `location`
look for a pattern in one, whoever made it; `sampling` makes one of a large pair.

The judge takes sigma from its error model. `pair` has no program, so it takes sigma from `limits`
in ulp, which `error_scale` widens where an element may have cancelled.
"""
