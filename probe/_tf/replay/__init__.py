"""What a replay needs of TensorFlow: tracing, kernels, and the traits of its ops."""
