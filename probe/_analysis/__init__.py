"""What a recorded history says: findings, loss-scale advice, comparisons. Needs only NumPy."""
