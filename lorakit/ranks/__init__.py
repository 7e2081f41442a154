"""Worker processes ("ranks") and the jobs that run on them. This package knows nothing of training.

A job starts in `pool`, and is pickled by `serialization`. `worker_group` sends it to the processes and
watches them, and `worker` runs it on each rank. `forkserver` starts and reaps the processes. `magic` and
`cell` build `%%ranks` on top of that.
"""
