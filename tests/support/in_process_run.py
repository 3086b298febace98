"""The job's side of `kernelmark run` and its collector, both in the test's process. It saves importing torch again."""

import atexit
import contextlib
import os
import threading
import time
from types import SimpleNamespace

import kernelmark as km
from kernelmark.collect.followed import FollowedProcess
from kernelmark.collect.output import Outputs
from kernelmark.record.native_calls import call
from kernelmark.record.settings import Settings
from kernelmark.runtime.run.job import Job
from kernelmark.runtime.session import session


@contextlib.contextmanager
def running(torch, monkeypatch, folder, **flags):
    """Afterwards, what this yields has the labelled `result` as it was read from the file `output`, or None.

    Its `traced_every_call` is true on a GPU if an earlier test ran torch.profiler, which keeps CUPTI's subscription. A
    window must then trace every call, and no step after it has its true time."""
    for owner, name in (session, "has_recorded"), (session.torch.profilers, "has_run"):
        monkeypatch.setattr(owner, name, False)
    monkeypatch.setattr(session, "before_profile", session.before_profile)
    seen = SimpleNamespace(output=folder / "out.json", result=None)
    settings = Settings(str(seen.output), **flags)
    followed = FollowedProcess(os.getpid(), folder, settings, Outputs(settings, os.getpid()))
    has_ended = threading.Event()

    def collect():
        while not has_ended.wait(0.1):
            followed.poll()

    collector = threading.Thread(target=collect)
    job = Job(session, settings, folder, time.time_ns())
    job.follow(session.torch)
    if torch.test_device == "cpu":
        torch.cuda._queued_calls.pop()[0]()
    collector.start()
    try:
        yield seen
    finally:
        job._at_exit()
        atexit.unregister(job._at_exit)
        job._hooks.close()
        session.profilers.observers.remove(job)
        session.captures.registry._listener = None
        km.disable()
        has_ended.set()
        collector.join()
        time.sleep(0.01)
        followed.poll()
        call("km_sample_job")(0)
        followed.finish()
    seen.traced_every_call = followed._were_calls_traced
    if seen.output.exists():
        seen.result = km.load(seen.output)._labelled
