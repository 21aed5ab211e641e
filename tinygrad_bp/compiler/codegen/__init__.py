"""Write a plan as LLVM IR. `module.py` walks the steps, and calls a writer for each."""
