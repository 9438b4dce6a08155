"""The ways in which devices share one model."""
