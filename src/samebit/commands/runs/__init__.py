"""Stored runs, as `verify` and `diff` read them: their files, their records and their models."""
