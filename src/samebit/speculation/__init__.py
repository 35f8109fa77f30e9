"""Guessing tokens, so that one step can commit several.

The target model is sampled exactly as without speculation, and a draft counts only if it is the
very token that was drawn. Nothing in this package can change an answer.
"""
