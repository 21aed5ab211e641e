"""What a model file holds: a table of every object that the model reaches. See docs/saving.md."""
