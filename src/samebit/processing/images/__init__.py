"""Images in prompts: fetching them, decoding them, and cutting them into tiles."""
