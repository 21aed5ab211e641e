"""Compiling a traced graph to machine code with LLVM, and running it. This package knows ops, not layers.

From a call of `bp.jit(f)` to running code:

1. `function.py` looks for a compiled version that fits the call. If none does, `version.py` traces one.
   `calls.py` flattens the arguments and results, and `state.py` moves the weights in and out.
2. `stage.py` decomposes the graph into the ops of `primitives.py`, and names the arrays that go in and out.
   `checks.py` turns its runtime checks into a count of failures, since machine code cannot raise.
3. `planning/` fuses the ops into loop nests (kernels), vectorises and tiles them, and lays out memory.
4. `codegen/` writes that plan as LLVM IR, using the vector arithmetic in `instructions/`.
5. `machine.py` has LLVM compile the IR, allocates the memory, and calls the code. Long kernels run in
   parallel, through `threads.py`, on as many cores as `cores.py` finds.

`fit` does not use `jit`: it enters at step 2, from `train/loops/compiled.py`, and runs an `EpochMachine`.
`backward.py` differentiates a compiled call. `payoff.py` estimates whether compiling is worth its time, and
`hot.py` compiles what a plain loop calls again and again.
"""
