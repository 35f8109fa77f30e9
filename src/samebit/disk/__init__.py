"""Folders of checksummed files, for the weight cache and the prefix cache's disk tier.

Whatever goes wrong with them costs only time: an entry is either whole or absent.
"""
