"""The gate says whether a change is safe to merge, by any asv suite or by a user's loader.

A suite lists cases. Each is opened on two sides in the worker's forks, where instruments measure
it. What they found is one verdict for each case, and the answer follows from those. `engine.py` is
the place to start.
"""
