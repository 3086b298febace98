"""`kernelmark demo`: one transformer block, recorded live or taken from the recording in this folder."""
