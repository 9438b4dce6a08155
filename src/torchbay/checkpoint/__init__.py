"""Checkpoints: the two formats, and getting and setting state."""
