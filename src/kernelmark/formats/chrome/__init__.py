"""Chrome's JSON trace format, which torch.profiler writes and which a labelled trace keeps."""
