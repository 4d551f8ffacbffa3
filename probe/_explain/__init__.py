"""Explain one training step by replaying it with chosen ops in a wider format."""
