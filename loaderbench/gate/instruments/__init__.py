"""An instrument is one kind of measurement: reach, output, counts, memory, timing or a profile.

A function that takes an `OpenCase` runs in that case's fork. One that takes tasks runs in the
worker, and directs forks.
"""
