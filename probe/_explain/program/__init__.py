"""A traced step as data."""
