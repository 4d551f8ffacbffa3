"""Catching the step that harmed a run: keeping it, going back to it, and saving it."""
