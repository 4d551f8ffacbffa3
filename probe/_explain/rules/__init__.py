"""From evidence to a cause and its remedies, both as data."""
