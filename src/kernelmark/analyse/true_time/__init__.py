"""The step in true time: as long as it takes with no profiler, and with the causes that its idle time has then.

A profiler slows the host, but hardly the kernels. So there are two sources. The window shows the kernels, and the order
in which the host launches them, waits for them and does other things. Unwatched steps give the step's true length, and
the time that the host spends on each source line. They are joined in these stages:

1. `groups` pairs the window's kinds of step with the unwatched steps, or says why that cannot be done.
2. `host_timeline` cuts the host's time in the window into segments, each with its source line.
3. `line_lengths` stretches or shrinks the segments until each line has its true length.
4. `gpu_queue` feeds the GPU from that timeline. Wherever the GPU runs dry, the host's segment is the cause.
5. `played_steps` repeats the last two until they agree, and then takes out the time in kernelmark's own hooks.
6. `balance` makes the result add up to the true step, and `step` puts it all together.
"""
