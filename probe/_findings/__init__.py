"""Findings as data. Needs no TensorFlow."""
