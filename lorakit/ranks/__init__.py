"""Worker processes ("ranks") and the jobs that run on them. This package knows nothing of training.

A job starts in `pool.Ranks`, is pickled by `serialization`, and waits in the queue of `dispatcher`. `workers`
sends it to the processes and watches them, and `worker` runs it on each rank. `forkserver` starts and reaps
the processes. `magic` and `cell` build `%%ranks` on top of that.
"""
