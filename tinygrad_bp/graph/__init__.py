"""The one traced graph, and the walks over it."""
