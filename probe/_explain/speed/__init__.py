"""Why mixed precision is slower."""
