"""What probe knows of Keras, on any backend. It imports neither Keras nor a framework."""
