"""Label files: kernelmark's own, and PyTorch's annotations."""
