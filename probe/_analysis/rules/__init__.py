"""Each rule reads a `Survey` of a run's history, and yields findings."""
