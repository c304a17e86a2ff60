"""The exceptions that are Kestrel's own."""


class FormatError(ValueError):
    """A file is damaged, truncated, too new or of a kind that Kestrel does not read."""


class DivergenceError(FloatingPointError):
    """Training stopped because the cost or a weight was about to leave the float32 range."""
