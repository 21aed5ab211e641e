"""`grad` and `value_and_grad`, which differentiate a function, to any order."""
