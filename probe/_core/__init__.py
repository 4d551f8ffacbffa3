"""Formats, records, statistics, text and timing. Needs no TensorFlow."""
