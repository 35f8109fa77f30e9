"""OpenAI's Responses API, as a translation of a chat."""
