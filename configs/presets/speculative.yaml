# Drafts from the prompt, the output so far and the prompt's other samples, while few sequences run.
speculative_config:
  method: suffix
  num_speculative_tokens: 4
