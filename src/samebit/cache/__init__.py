"""Who holds which block of the KV cache, and what each block is known to contain. Ids only."""
