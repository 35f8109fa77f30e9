"""One manager for each kind of cache. `BlockTables` keeps them in step."""
