"""OpenAI's Responses API, as a chat completion in other clothes."""
