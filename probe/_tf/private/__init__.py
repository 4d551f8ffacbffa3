"""Everything that touches a non-public name of TensorFlow or Keras."""
