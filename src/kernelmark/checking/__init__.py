"""The part of `kernelmark run --check` that runs in the job: the probes that show where a replay fails.

- Faults and hangs: `markers` note how far each replay has come, at the places that `placement` chooses.
- NaNs: `dataflow` works out who reads what, `nan_plan` chooses the outputs to check, and `nans` adds `nan_kernels`.
- Freed memory: `freed_memory` compares the addresses in the kernels' arguments with the blocks that are freed.

The last two start from the `accesses` that the framework's adapter logged during the capture.
"""
