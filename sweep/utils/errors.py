class SweepError(ValueError):
    """A sweep file, sweep directory or option is invalid. The message has the cause and a hint."""


class TrialsFailed(RuntimeError):
    """A sweep ended with trials missing. The finished trials are kept."""


class DataError(ValueError):
    """Scans or a store cannot be used. The message names the file, the cause and the remedy."""
