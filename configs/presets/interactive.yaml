# One user at a time: fewer buckets to compile, and room for a long conversation.
max_num_seqs: 4
max_num_batched_tokens: 2048
max_model_len: 8192
max_tokens: 1024
