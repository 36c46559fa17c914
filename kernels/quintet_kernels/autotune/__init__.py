"""the autotuner: the GPU at hand checks and times each op's kernels at the model's shapes, and the fastest runs."""
