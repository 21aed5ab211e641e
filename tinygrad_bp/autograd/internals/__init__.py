"""The guarantees behind `value.py`, each kept out of its way behind one named call."""
