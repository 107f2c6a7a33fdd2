"""The Kohonen segmenter's file I/O and region selector. The method itself is in models.kohonen."""
