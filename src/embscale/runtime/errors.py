"""Exceptions that are reported without a traceback."""


class UserError(Exception):
    """An error in the user's input or environment. The message names the cause and the fix."""


class Diverged(ArithmeticError):
    """Training produced a NaN or an infinite value."""
