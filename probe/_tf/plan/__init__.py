"""Precision plans: which layers of a model must stay in float32 under a mixed policy."""
