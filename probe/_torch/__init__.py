"""Recording PyTorch: its tensors, modules, optimizers and loss scaler."""
