"""The package's logger."""

import logging
import traceback

from tensorferry._base.errors import printable

logger = logging.getLogger("tensorferry")


def log_failure(what: str, error: BaseException) -> None:
    """Logs a traceback. Not with `exc_info=`, because the exception's text may quote a peer."""
    text = "".join(traceback.format_exception(error)).rstrip()
    logger.error("%s failed:\n%s", what, printable(text))
