"""Runs on disk, as docs/run-format.md specifies them. Needs no TensorFlow."""
