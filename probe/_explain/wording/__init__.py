"""The English of a diagnosis."""
