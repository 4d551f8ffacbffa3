"""probe.LossScaleOptimizer beside Keras's scaler and float32."""
