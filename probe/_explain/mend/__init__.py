"""Trying remedies on a step."""
