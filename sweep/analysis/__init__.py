"""From records to selected LRs and rankings. Imports neither Ray nor torch."""
