"""The ways to run some epochs: in Python, as machine code, first one and then the other, or by
Levenberg-Marquardt. Each subclasses `EagerLoop`, which is also what the compiled ones fall back on."""
