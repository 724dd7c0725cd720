"""Running the library's code in a child, with the pinned packages and no others.

command (client) -> server, which holds the third-party imports -> a fork for each case
"""
