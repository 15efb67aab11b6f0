"""The one error of saving and loading."""


class CheckpointError(RuntimeError):
    """A checkpoint cannot be saved or loaded; the message says why."""
