"""Errors, text, files and progress bars, with no knowledge of sweeps or stores."""
