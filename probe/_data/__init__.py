"""Plain data: formats, records, statistics and findings. Needs only NumPy."""
