"""The instruments, each of which makes one kind of measurement.

Those in `exact.INSTRUMENTS` share an untimed run of a case, around which `reach` and `inputs`
note what it uses. `timing`, `epochs` and `measures` each give one ratio from a pair of processes,
and `profile` explains a slowdown.

A function that takes an `OpenCase` runs in that case's fork. One that takes tasks runs in the
worker, and directs forks.
"""
