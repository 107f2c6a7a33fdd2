class ModelError(ValueError):
    """A network cannot be built or trained with the provided arguments."""
