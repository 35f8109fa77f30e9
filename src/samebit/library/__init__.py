"""`LLM` and `AsyncLLM`: samebit as a Python library."""
