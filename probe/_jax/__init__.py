"""Recording JAX."""
