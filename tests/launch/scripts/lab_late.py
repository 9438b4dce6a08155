"""A module that is imported only once the step runs."""

SHIFT = 0.0
