"""Small, untimed checks of the library's behaviour. The gate runs them, and asv does not.

Each `scenario_` function gives its checks by name. A check opens what it needs itself, so that it
can be run alone, and returns all that a user would get.
"""
