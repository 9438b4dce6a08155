"""Checkpointer: the file, and what goes into it."""
