"""From a Hub id or a folder to a model in memory. No code or pickle of a model's is ever run."""
