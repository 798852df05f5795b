"""Which session is meant where none is given."""

import os
import threading

from tensorferry._executor.session import Session, entered_sessions

_fallback: Session | None = None
_fallback_lock = threading.RLock()


def default_session() -> Session:
    """The session of this thread's or task's innermost `with`, or else one in this process."""
    entered = entered_sessions.get()
    return entered[-1] if entered else _fallback_session()


def local_session() -> Session:
    """As `default_session`, but it passes over those with servers."""
    local = (
        session for session in reversed(entered_sessions.get()) if session._executor is not None
    )
    return next(local, None) or _fallback_session()


def _fallback_session() -> Session:
    global _fallback
    with _fallback_lock:
        if _fallback is None or _fallback._is_closed:
            _fallback = Session()
        return _fallback


def choose_session(given: object, fallback: Session | None = None) -> Session:
    """What `session=` comes to."""
    if given is not None and not isinstance(given, Session):
        raise TypeError(f"session must be a Session or None, not {type(given).__name__}")
    return given or fallback or default_session()


def _forget_in_child() -> None:
    global _fallback, _fallback_lock
    _fallback = None
    _fallback_lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_in_child)
