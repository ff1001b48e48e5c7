"""The errors that the command line shows without a traceback."""


class UserError(Exception):
    """A mistake in a config, a command or an input file. The message names it and the remedy. Exit status 2."""


class RunError(Exception):
    """A run that cannot go on, such as a full disk or a diverged loss. Exit status 1."""
