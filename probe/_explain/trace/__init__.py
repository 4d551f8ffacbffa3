"""Tracing a step, and reading its graph."""
