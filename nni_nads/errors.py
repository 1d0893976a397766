"""The exceptions whose messages are meant for the user."""


class NadsError(ValueError):
    """Something in the data, the settings or a run folder is wrong; the message says what."""


class DivergedError(NadsError):
    """Training reached a loss that is not a finite number."""


class NotInstalledError(NadsError):
    """No view, score, operation or space has the name that was asked for."""
