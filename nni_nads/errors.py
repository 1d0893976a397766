"""The one exception whose message is meant for the user."""


class NadsError(ValueError):
    """Something in the data, the settings or a run folder is wrong; the message says what."""
