"""`jaxmind batch`: turns files of prompts into a file of results, and resumes if it is killed."""
