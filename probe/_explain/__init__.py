"""Explain one training step by replaying it with chosen ops in float32."""

from probe._explain.diagnose import explain
from probe._explain.speed import explain_speed

__all__ = ["explain", "explain_speed"]
