"""The files that kernelmark reads and writes. Each format has one home, with its reader and its writer."""
