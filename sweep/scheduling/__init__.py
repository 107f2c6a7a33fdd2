"""Which trials form the next job, and how far a sweep has progressed."""
