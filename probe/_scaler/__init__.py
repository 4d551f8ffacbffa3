"""probe.LossScaleOptimizer: a loss scale that follows the largest gradient."""
