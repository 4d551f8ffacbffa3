"""What replays show: damaged ops, where a bad value was born, and where a gradient is lost."""
