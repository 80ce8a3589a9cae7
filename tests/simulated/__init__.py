"""The parts of `tests/simulated_gpu.py`."""
