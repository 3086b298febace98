"""A program's own clock."""

import itertools
import json
import statistics
import time


class StepClock:
    def __init__(self):
        self.times = []

    def tick(self):
        self.times.append(time.time())

    def lengths(self):
        return [end - start for start, end in itertools.pairwise(self.times)]

    def print(self, **more):
        print(json.dumps({"step_seconds": statistics.median(self.lengths()), "times": self.times, **more}))
