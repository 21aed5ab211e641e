"""Finding out whether a graph treats each row of a batch apart, and making use of that."""
