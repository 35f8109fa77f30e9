"""Ranks and replicas: one model on several processes, and several models behind one front end."""
