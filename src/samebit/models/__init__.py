"""Architectures. A family is a typed config that says how its layers differ from Llama's."""
