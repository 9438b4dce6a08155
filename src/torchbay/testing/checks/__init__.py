"""The checks. `table` lists them in the order in which they run."""
