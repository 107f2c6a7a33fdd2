"""The functions behind the commands that import data and run sweeps."""
