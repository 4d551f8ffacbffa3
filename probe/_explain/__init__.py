"""Explain one training step by replaying it with chosen ops in float32."""

from probe._explain.diagnose import explain, explain_recorded, run_recorded
from probe._explain.speed.timing import explain_speed

__all__ = ["explain", "explain_recorded", "explain_speed", "run_recorded"]
