"""Explain one training step by replaying it with chosen ops in float32."""

from probe._explain.diagnose import explain

__all__ = ["explain"]
