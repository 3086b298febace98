"""For each program in `frameworks`, the changes that `benchmarks.gpu.following` times against it."""
