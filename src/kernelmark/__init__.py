"""Names for the kernels in CUDA graph replays."""
