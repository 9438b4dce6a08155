"""Batches: dealing them among ranks, moving them and joining them."""
