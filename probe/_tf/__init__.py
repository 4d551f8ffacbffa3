"""The TensorFlow side of recording, and what the replay shares with it."""
