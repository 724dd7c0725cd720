"""Running a side's code apart from the command.

command (client) -> the worker, which holds the third-party imports -> a fork for each case
"""
