"""A numerics probe for TensorFlow mixed-precision training."""
