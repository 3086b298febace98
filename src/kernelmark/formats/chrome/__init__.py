"""Chrome's JSON trace format, as torch.profiler writes it.

Both ways   `schema` names what is read of an event, and `numbers` keeps times exact. `embedded` is the labels that a
            trace carries, and `pytorch_labels` is PyTorch's kind. `source` is where the events lie in the file.
Reading     `reader` takes the `header`, cuts the events into `pieces`, parses each to a `batch` and joins those into
            `columns`. `repair` and `limits` deal with damaged files. `processes` tells merged
            processes apart, and `frames` finds what the Python code was doing.
Writing     `writer` decides on `gpu_edits` and `side_threads`. Then it either has `splice` copy the file, cut at its
            `splice_points` (found from its `keys`), or has `emit` make new events. `reread` gives any writer the
            file's events again, and keeps the `gpu_args`.
"""
