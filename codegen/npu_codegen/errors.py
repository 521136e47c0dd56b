"""What the compiler raises."""


class Unsupported(Exception):
    """The op can't be expressed, for the reason in the message. This is not a bug."""


class ShapeError(Exception):
    """Sizes that must agree can't be shown to. With plain integers this is a bug."""


class InvalidGraph(Exception):
    """A lowering or a pass broke a rule of the IR."""
