"""Recording from inside a TensorFlow step."""
