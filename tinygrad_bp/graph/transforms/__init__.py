"""The transforms of functions that are built on traced graphs: `vmap`, `scan` and the Jacobians."""
