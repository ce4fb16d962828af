# Leaves most of the GPU's memory to other work.
gpu_memory_utilization: 0.4
max_num_seqs: 128
max_num_batched_tokens: 4096
