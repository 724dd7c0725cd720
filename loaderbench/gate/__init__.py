"""Two revisions side by side: verdicts, bisection, calibration and profiles."""
