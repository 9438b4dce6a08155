"""The ``deepspeed`` strategy at work. Only a worker imports this."""
