"""A cluster from the TF_CONFIG variable."""

import ast
import json
import os
from typing import Any

from tensorferry._base.errors import FailedPrecondition, InvalidArgument, NotFound
from tensorferry._cluster.jobs import Jobs, Task, check_jobs, check_number, find_own_task

_EXAMPLE = '{"cluster": {"ps": ["host:2222"], ...}, "task": {"type": "ps", "index": 0}}'

# The keys that TensorFlow and its schedulers write, and that say nothing of a process's role.
_OTHER_KEYS = ("environment", "rpc_layer", "service", "session_master", "eval_session_master")
_OTHER_TASK_KEYS = ("trial", "cloud")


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
        task = {} if config.get("task") is None else _lower_keys(config["task"], 'its "task"')
        if not task:
            _refuse_unknown(config, "it", "task", ("cluster", *_OTHER_KEYS))
            return jobs, None
        if not isinstance(task.get("type"), str):
            _refuse_unknown(task, 'its "task"', "type", ("index", *_OTHER_TASK_KEYS))
            raise ValueError('its "task" has no "type" that names a job')
        number = None if task.get("index") is None else check_number(task["index"], "its index")
        if number is None:
            _refuse_unknown(task, 'its "task"', "index", ("type", *_OTHER_TASK_KEYS))
        return jobs, find_own_task(jobs, task["type"].strip(), number)
    except (ValueError, TypeError, NotFound) as problem:
        raise InvalidArgument(f"TF_CONFIG is malformed: {problem}. It is like {_EXAMPLE}") from None


def _refuse_unknown(
    mapping: dict[str, Any], what: str, missing: str, known: tuple[str, ...]
) -> None:
    """Where a key is missing, an unknown one may be its misspelling."""
    if unknown := [key for key in mapping if key != missing and key not in known]:
        listed = ", ".join(map(repr, unknown))
        raise ValueError(f'{what} has no "{missing}", but the unknown key {listed}')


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
    return _refuse_repeats([(str(key).strip().lower(), value) for key, value in mapping.items()])
