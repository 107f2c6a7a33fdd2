"""Training and scoring trials in one process, without Ray."""
