"""The exceptions. Each one's text is a line with the cause and a remedy."""


class Error(Exception):
    """The base of Kiln's exceptions."""


class InputError(Error, ValueError):
    """An argument is wrong, or the model is not made for this kind of request."""


class TooLongError(InputError):
    """A prompt or a text has more tokens than the context holds."""


class FileError(Error, OSError):
    """A file cannot be read or written."""


class ModelError(Error):
    """The file is damaged, is not a model, or needs something that Kiln lacks."""


class DeviceError(Error):
    """A device is missing, has too little memory, or has failed."""


class DownloadError(Error):
    """The hub or the registry cannot be reached, or refused."""
