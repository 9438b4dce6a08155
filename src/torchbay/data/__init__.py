"""Batches: sharding them among ranks, moving them and concatenating them."""
