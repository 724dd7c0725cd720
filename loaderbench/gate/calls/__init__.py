"""Recording what a benchmark's calls into the library do.

The benchmark's own code is rewritten as it is imported, so that it announces each call, operator
and loop. The library is left alone: it runs at full speed, and may be compiled, cached or
refactored in any way without changing what is recorded.
"""
