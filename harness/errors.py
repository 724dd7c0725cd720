"""The errors that reach a user as a message, with no traceback."""


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""


class Skip(Exception):
    """A case that cannot run on this commit or machine. The message is the reason."""
