"""`loaderbench run`: a training script, run as Python would, while all of its job is watched.

Neither torch nor NumPy is imported before the script does it: it may set their variables first.
This file imports nothing, since every Python that the script starts imports it.
"""
