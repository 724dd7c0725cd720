"""A small NumPy reader for recordings in experanto's format, with the same calls.

Imports inside the package are relative, so that it can be loaded under any name.
"""

from .experiment import Experiment
from .interpolators import Interpolator

__all__ = ["Experiment", "Interpolator"]
