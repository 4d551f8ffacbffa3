"""A run in TensorBoard: live, or exported from disk.

A point stands for a stretch of steps. It holds their sums and maxima, so it shows any overflow.
"""
