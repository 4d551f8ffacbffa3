"""Finding the ops, the values and the loss scale behind a harm."""
