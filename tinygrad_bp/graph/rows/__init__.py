"""Whether a graph treats each row (sample) of a batch separately, and making use of that.

`independence.py` is the analysis, `rules.py` has its rule for each op, and `jacobian.py` uses it for speed.
"""
