"""The step loop, and the two ways into it from Python: `LLM` and `AsyncLLM`."""
