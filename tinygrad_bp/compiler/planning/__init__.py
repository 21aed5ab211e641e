"""Decide what the loops are and where the arrays lie. `plan.py` calls the other modules in turn."""
