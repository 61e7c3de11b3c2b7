"""The errors that minitensor raises. Each is also the built-in that a user would catch."""


class MinitensorError(RuntimeError):
    """The base of every error in this module."""


class ShapeError(MinitensorError, ValueError):
    """Shapes, axes or sizes do not fit the op."""


class DTypeError(MinitensorError, TypeError):
    """A dtype, or a Python value, does not fit the op."""


class IndexingError(MinitensorError, IndexError):
    """An index or a label is out of range or malformed."""


class ShardingError(MinitensorError, ValueError):
    """A mesh or a placement is malformed."""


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
