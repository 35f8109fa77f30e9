"""Turns a plan into a forward pass, and owns the KV memory."""
