"""Reading, labelling and reporting a large trace, beside the peers. Run `python -m benchmarks.offline`."""
