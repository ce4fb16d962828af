"""OpenAI's requests and responses, as the server and the batch runner share them."""
