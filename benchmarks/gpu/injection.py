"""What `kernelmark run` costs a C++ program, beside Nsight Systems."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.common import target

NODES = 1000
bundled = map(str, Path("/opt/nvidia").glob("nsight-compute/*/host/target-linux-*/nsys"))
nsys = shutil.which("nsys") or next(bundled, None)


def timings(*command):
    """The program's own, and when the first line reached stderr."""
    with subprocess.Popen(list(map(str, command)), cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stderr.readline()
        first_line = time.time()
        printed = child.communicate()[0].decode()
    return json.loads(printed[printed.index("{") : printed.index("}") + 1]) | {"first_line": first_line}


def ours(replays):
    return sys.executable, "-m", "kernelmark", "run", "--skip", 0, "--replays", replays, "-o", "t.json.gz", "--force"


with tempfile.TemporaryDirectory() as folder:
    subprocess.run(["nvcc", Path(__file__).with_name("chain.cu"), "-o", "chain"], cwd=folder, check=True)
    program = "./chain", NODES, 20, 1
    bare, injected = timings(*program), timings(*ours(5), *program)
    theirs = nsys and timings(nsys, "profile", "--cuda-graph-trace=node", "--trace=cuda,nvtx", *program)
    large = timings(*ours(200), "./chain", NODES, 200, 0)

runs = {"bare": bare, "kernelmark": injected} | ({"nsys": theirs} if theirs else {})
print(f"A chain of {NODES:,} kernels, each in a range")
for name, run in runs.items():
    print(
        f"  {name:10}  capture and instantiation {run['build'] * 1e3:.2f} ms; "
        f"a launch {run['early'] * 1e6:,.0f} µs at first and {run['late'] * 1e6:,.0f} µs later"
    )
added = injected["build"] / bare["build"] - 1
target(added < 0.2, f"injection adds {added:.0%} to capture and instantiation (under 20%)")
if theirs:
    target(injected["early"] <= theirs["early"], "before and in the window, a launch is no slower than under nsys")
    target(injected["late"] <= theirs["late"], "after the window, a launch is no slower than under nsys")
wait = large["first_line"] - large["end"]
target(wait < 1, f"{200 * NODES:,} kernels: the table comes {wait:.2f} s after the program's end (under 1 s)")
