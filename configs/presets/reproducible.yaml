# Greedy float32, whose tokens equal transformers'. On a GPU this runs on the slower XLA kernels.
dtype: float32
kernel_backend: xla
temperature: 0
