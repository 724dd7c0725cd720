"""Running a side's code apart from the command.

command (client) -> the worker, which holds the third-party imports -> a fork for each case

A fork may also come from another Python that the worker starts, or from a fork that has imported
its module.
"""
