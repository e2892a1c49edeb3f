"""Process logs. An exception is logged by its type and place, because its text can hold content."""

import logging
import re
import sys
import time
import traceback
from types import TracebackType

from appliance.errors import TokenboothError

_ExcInfo = tuple[type[BaseException], BaseException, TracebackType | None] | tuple[None, None, None]
_PLACES_AND_TYPE = re.compile(r"(?:  File .*\n(?:    .*\n)*)*[\w.]*")


class _WithoutExceptionText(logging.Formatter):
    def formatTime(self, record: logging.LogRecord, datefmt: str | None = None) -> str:  # noqa: N802
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        """Granian writes an exception that reaches it into the message, text and all."""
        said, found, trace = record.message.partition("Traceback (most recent call last):\n")
        if found:
            record.message = said + _PLACES_AND_TYPE.match(trace)[0]  # type: ignore[index]
        return super().formatMessage(record)

    def formatException(self, ei: _ExcInfo) -> str:  # noqa: N802
        _, error, trace = ei
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
            trace = error.__traceback__
        ours = f": {error}" if isinstance(error, TokenboothError) else ""
        return "".join(traceback.format_tb(trace)) + type(error).__name__ + ours


def log_to_stderr(process: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_WithoutExceptionText(f"%(asctime)s {process} %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("appliance").setLevel(logging.INFO)
    sys.excepthook = lambda *raised: logging.critical("stopped by an error", exc_info=raised)


def set_level(level: str) -> None:
    """Of our own loggers only: a library's debug lines can quote what it sends."""
    logging.getLogger("appliance").setLevel(level.upper())
