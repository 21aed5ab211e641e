"""The ways to run some epochs: in Python, as machine code, first one and then the other, or by
Levenberg-Marquardt. Each is an `EagerLoop`, and reports its epochs in the same form."""
