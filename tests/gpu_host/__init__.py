"""Tests and measures the CUDA back end on a host with no network. It imports only the stdlib."""
