"""`jaxmind batch`: a file of prompts in, a file of results out, however often it is killed."""
