"""The public calls on files. From here down, nothing knows CUDA or a framework."""
