"""The errors that minitensor raises. Each is also the built-in that a user would catch."""

import re
import sys
import traceback

_NOT_THE_USERS = {"minitensor", "numpy", *sys.stdlib_module_names}


class MinitensorError(RuntimeError):
    """The base of every error in this module. Its message names the user's line that raised it."""

    def __str__(self) -> str:
        message = super().__str__()
        places = [
            f"{frame.f_code.co_filename}:{line}"
            for frame, line in traceback.walk_tb(self.__traceback__)
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_USERS
        ]
        has_place = not places or places[-1] in message or re.search(r"(\.py|>):\d", message)
        return message if has_place else f"{message} (at {places[-1]})"


class ShapeError(MinitensorError, ValueError):
    """Shapes, axes or sizes do not fit the op."""


class DTypeError(MinitensorError, TypeError):
    """A dtype, or a Python value, does not fit the op."""


class AxisError(ShapeError, IndexError):
    """An axis is out of range."""


class OptionError(DTypeError, ShapeError):
    """An option has a value that makes no sense."""


class CopyError(ShapeError, BufferError):
    """Memory was to be shared with another library, and can only be copied."""


class IndexingError(MinitensorError, IndexError):
    """An index or a label is out of range or malformed."""


class LinAlgError(IndexingError, ValueError):
    """A matrix is singular, or not positive definite. Kernels report it as they do a bad index."""


class ShardingError(MinitensorError, ValueError):
    """A mesh or a placement is malformed."""


class ShardAxisError(ShardingError, IndexError):
    """The axis to split is out of range."""


class DeviceError(MinitensorError):
    """A device is unknown or unusable, or operands are on different devices."""


class JitError(MinitensorError):
    """A jitted function did something that a replay could not repeat."""


class CompileError(MinitensorError):
    """A kernel is malformed or could not be compiled."""


class CheckpointError(MinitensorError):
    """Stored state is damaged or does not fit the model."""


class NanError(MinitensorError, FloatingPointError):
    """An op made a NaN while CHECK_NAN was on."""
