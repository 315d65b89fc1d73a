"""A policy behind OpenAI's chat API: the whole loop of searching and refining runs for each request."""
