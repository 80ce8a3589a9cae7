"""The GPU's kernels. Each has a plain twin in torch, which says what it computes."""
