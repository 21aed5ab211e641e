"""May a function be replaced by its trace, and for how long?

One call runs under a profiling hook (`watch.py`), which sees each piece of code that runs, and each call that
reaches outside, as to a clock or a file. Just before a piece of code first runs, the variables that it names
are recorded (`state.py`). If the call changed none of them and reached nothing outside, the function is pure
(`purity.py`). The record then serves as the trace's guards: once it differs, the function is traced again.
"""
