"""The files of a sweep directory, and the messages that carry them between processes."""
