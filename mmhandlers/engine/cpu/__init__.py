"""What only a CPU uses: contiguous states, layers in few operations, and 16-bit weights."""
