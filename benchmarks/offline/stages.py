"""Prints the seconds that reading a trace takes, and those that every analysis of it takes, as JSON."""

import json
import sys
import time

from kernelmark.api.result import Result
from kernelmark.formats.chrome.reader import read_trace
from kernelmark.formats.labels.reader import read_labels
from kernelmark.match.join import label_trace


def main(trace_path, labels_path):
    began = time.perf_counter()
    trace = read_trace(trace_path)
    read = time.perf_counter()
    labelled = label_trace(trace, read_labels(labels_path))
    matched = time.perf_counter()
    Result(labelled).report().to_dict()
    print(json.dumps({"read": read - began, "match": matched - read, "analyses": time.perf_counter() - matched}))


if __name__ == "__main__":
    main(*sys.argv[1:])
