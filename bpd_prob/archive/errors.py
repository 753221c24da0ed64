"""The one error of model files."""


class ModelFileError(ValueError):
    """A model cannot be saved, or a file cannot be loaded."""
