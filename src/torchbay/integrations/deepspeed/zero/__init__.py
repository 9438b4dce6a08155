"""The runtime of the ``deepspeed`` strategy. Only a worker imports this."""
