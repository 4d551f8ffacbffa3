"""Recording, from the rows of a ring to a log. Needs no TensorFlow."""
