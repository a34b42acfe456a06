"""Kiln compiles a GGUF language model and runs it on any GPU, or on the CPU.

import kiln

model = kiln.Model("HuggingFaceTB/SmolLM2-135M-Instruct")
print(model.chat("What is the capital of France?").text)
"""

from . import _native
from ._errors import (
    DeviceError,
    DownloadError,
    Error,
    FileError,
    InputError,
    ModelError,
    TooLongError,
)
from ._model import Model
from ._reply import Choice, Reply, ToolCall, Usage
from ._stream import Stream

__version__: str = _native.VERSION
__all__ = [
    "Choice",
    "DeviceError",
    "DownloadError",
    "Error",
    "FileError",
    "InputError",
    "Model",
    "ModelError",
    "Reply",
    "Stream",
    "TooLongError",
    "ToolCall",
    "Usage",
]
