"""What a callback is, how it is called, and the built-in ones."""
