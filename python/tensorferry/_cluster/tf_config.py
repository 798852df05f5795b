"""A cluster from the TF_CONFIG variable."""

import ast
import json
import os
from typing import Any

from tensorferry._base.errors import FailedPrecondition, InvalidArgument, NotFound
from tensorferry._cluster.jobs import Jobs, Task, check_jobs, check_number, find_own_task

_EXAMPLE = '{"cluster": {"ps": ["host:2222"], ...}, "task": {"type": "ps", "index": 0}}'


def read_tf_config() -> tuple[Jobs, Task | None]:
    """The jobs, and the task that this process is."""
    text = os.environ.get("TF_CONFIG", "")
    if not text.strip():
        raise FailedPrecondition(f"TF_CONFIG is not set; it should be like {_EXAMPLE}")
    try:
        config = _lower_keys(_parse_config(text), "it")
        if "cluster" not in config:
            raise ValueError(f'it has no "cluster", only {", ".join(map(repr, config)) or "{}"}')
        jobs = check_jobs(config["cluster"])
        task = _lower_keys(config.get("task") or {}, 'its "task"')
        if not task:
            return jobs, None
        if not isinstance(task.get("type"), str):
            raise ValueError('its "task" has no "type" that names a job')
        number = None if task.get("index") is None else check_number(task["index"], "its index")
        return jobs, find_own_task(jobs, task["type"].strip(), number)
    except (ValueError, TypeError, NotFound) as problem:
        raise InvalidArgument(f"TF_CONFIG is malformed: {problem}. It is like {_EXAMPLE}") from None


def _parse_config(text: str) -> object:
    """Reads JSON, a printed dict, or either with the quotes that an env file leaves around it."""
    text = text.strip().lstrip("\ufeff").strip()
    try:
        config = json.loads(text, object_pairs_hook=_refuse_repeats)
    except (json.JSONDecodeError, RecursionError) as problem:
        if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
            return _parse_config(text[1:-1])
        try:
            config = ast.literal_eval(text)
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            raise ValueError(f"it is not JSON ({problem})") from None
    return _parse_config(config) if isinstance(config, str) else config


def _refuse_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    seen: dict[str, object] = {}
    for key, value in pairs:
        if seen.setdefault(key, value) != value:
            raise ValueError(f"it has {key!r} twice")
    return seen


def _lower_keys(mapping: object, what: str) -> dict[str, Any]:
    if not isinstance(mapping, dict):
        raise TypeError(f"{what} must be an object, not a {type(mapping).__name__}")
    return {str(key).strip().lower(): value for key, value in mapping.items()}
