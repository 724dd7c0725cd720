"""The history: the contents of a results folder, and the findings that follow from them.

Only `store.Store` reads and writes such a folder. A `place` is a commit's index in the list of
commits, oldest first.
"""
