"""`LLM` and `token_logprobs`: the API for Python programs."""
