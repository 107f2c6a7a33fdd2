"""From a sweep file to a resolved sweep: its folds, configurations and keys."""
