"""Replacing the weights of a running engine, pausing it, and putting it to sleep."""
