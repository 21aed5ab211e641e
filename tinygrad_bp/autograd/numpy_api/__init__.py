"""What makes a Value, and a tracer, feel like an ndarray: operators, methods, indexing and `np.*` calls."""
