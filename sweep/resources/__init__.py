"""The available hardware, and estimates of what a configuration needs of it."""
