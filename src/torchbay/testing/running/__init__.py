"""Running the checks, each in a process that may crash or hang."""
