"""Measuring what recording adds to a step."""
