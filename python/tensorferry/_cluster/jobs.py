"""Which tasks a cluster has: from a mapping, from TF_CONFIG, or from the ranks of a group."""

import ast
import json
import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from tensorferry._base.errors import FailedPrecondition, InvalidArgument, NotFound
from tensorferry._client.client import Client
from tensorferry._cluster.device_names import JOB_NAME

LOCAL = "local"  # The address of this process.
EVALUATOR = "evaluator"  # TensorFlow lets this job be missing from the cluster.

Address: TypeAlias = str | os.PathLike[str]
Addresses: TypeAlias = Address | Sequence[Address] | Mapping[int, Address]
Jobs: TypeAlias = dict[str, dict[int, str]]

_EXAMPLE = '{"cluster": {"ps": ["host:2222"], ...}, "task": {"type": "ps", "index": 0}}'


class Task(NamedTuple):
    job: str
    number: int

    def __str__(self) -> str:
        return f"/job:{self.job}/replica:0/task:{self.number}"


def check_jobs(jobs: object) -> Jobs:
    """Each job's addresses by task number, in order. A job with no tasks is left out."""
    if not isinstance(jobs, Mapping):
        raise TypeError(
            'a cluster maps job names to addresses, as in {"worker": ["host:2222"]}, and is not a '
            f"{type(jobs).__name__}"
        )
    checked: Jobs = {}
    for job, addresses in jobs.items():
        if not isinstance(job, str) or not JOB_NAME.fullmatch(job.strip()):
            raise InvalidArgument(f"a job's name has letters, digits, _, . and -, unlike {job!r}")
        if job.strip() in checked:
            raise InvalidArgument(f"the job {job.strip()!r} is given twice")
        if tasks := _check_tasks(job.strip(), addresses):
            checked[job.strip()] = tasks
    if not checked:
        raise InvalidArgument("a cluster needs a job with at least one task")
    return checked


def split_addresses(addresses: object) -> object:
    """A list for one address, or for several with commas between them, as flags give them."""
    if isinstance(addresses, str) and "," in addresses:
        return [address for address in addresses.split(",") if address.strip()]
    return [addresses] if isinstance(addresses, str | os.PathLike) else addresses


def find_job(jobs: Jobs, name: str) -> str:
    """The job of that name, in any letter case if that leaves no doubt."""
    if name in jobs:
        return name
    alike = [job for job in jobs if job.casefold() == name.strip().casefold()]
    if len(alike) != 1:
        raise NotFound(f"the cluster has no job {name!r}; it has {', '.join(map(repr, jobs))}")
    return alike[0]


def find_task(jobs: Jobs, job: str, number: int) -> Task:
    job = find_job(jobs, job)
    if number not in jobs[job]:
        numbers = list(jobs[job])
        is_range = len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1
        known = f"{numbers[0]} to {numbers[-1]}" if is_range else ", ".join(map(str, numbers))
        raise NotFound(f"the job {job!r} has no task {number}, only {known}")
    return Task(job, number)


def find_own_task(jobs: Jobs, job: str, number: int | None) -> Task:
    """As `find_task`, but an evaluator need not be listed, nor a job's only task numbered."""
    if job.lower() == EVALUATOR and EVALUATOR not in map(str.lower, jobs):
        return Task(EVALUATOR, number or 0)
    job = find_job(jobs, job)
    if number is None and len(jobs[job]) > 1:
        raise InvalidArgument(f"the job {job!r} has {len(jobs[job])} tasks; say which this one is")
    return find_task(jobs, job, min(jobs[job]) if number is None else number)


def find_chief(jobs: Jobs) -> Task | None:
    by_name = {job.lower(): job for job in jobs}
    others = (name for name in by_name if name not in ("ps", EVALUATOR))
    for name in ("chief", "master", "worker", *others):
        if job := by_name.get(name):
            return Task(job, min(jobs[job]))
    return None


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
        number = None if task.get("index") is None else _check_number(task["index"], "its index")
        return jobs, find_own_task(jobs, task["type"].strip(), number)
    except (ValueError, TypeError, NotFound) as problem:
        raise InvalidArgument(f"TF_CONFIG is malformed: {problem}. It is like {_EXAMPLE}") from None


def deal_ranks(counts: Mapping[str, int | None], world_size: int) -> list[Task]:
    """The task of each rank. A count of None takes the ranks that the others leave."""
    if not isinstance(counts, Mapping):
        raise TypeError(f'jobs is like {{"ps": 2, "worker": None}}, not a {type(counts).__name__}')
    fixed = {
        job: _check_number(count, f"the count for {job!r}")
        for job, count in counts.items()
        if count is not None
    }
    rest = world_size - sum(fixed.values())
    open_count = len(counts) - len(fixed)
    if open_count > 1:
        raise InvalidArgument("only one job can take the remaining ranks with None")
    if rest < 1 if open_count else rest != 0:
        needed = f"{'at least ' * open_count}{sum(fixed.values()) + open_count}"
        raise InvalidArgument(f"{dict(counts)} needs {needed} ranks; the group has {world_size}")
    return [Task(job, number) for job in counts for number in range(fixed.get(job, rest))]


def _check_tasks(job: str, addresses: object) -> dict[int, str]:
    addresses = split_addresses(addresses)
    if isinstance(addresses, Mapping):
        numbered = {
            _check_number(key, f"a task of {job!r}"): address for key, address in addresses.items()
        }
        if len(numbered) < len(addresses):
            raise InvalidArgument(f"the job {job!r} has a task twice")
    elif isinstance(addresses, Sequence):
        numbered = dict(enumerate(addresses))
    else:
        raise TypeError(
            f"the job {job!r} needs a list of addresses, or a mapping of task numbers to them, not "
            f"{type(addresses).__name__}"
        )
    return {key: _check_address(Task(job, key), numbered[key]) for key in sorted(numbered)}


def _check_address(task: Task, address: object) -> str:
    if isinstance(address, os.PathLike):
        address = Path(address).absolute().as_uri()
    if not isinstance(address, str):
        raise TypeError(f"the address of {task} must be a str, not {type(address).__name__}")
    address = address.strip().removeprefix("grpc://")
    if address.lower() == LOCAL:
        return LOCAL
    try:
        Client(address).close()  # It parses the address, and dials nothing.
    except InvalidArgument as error:
        raise InvalidArgument(f"{task}: {error}") from None
    return address


def _check_number(given: Any, what: str) -> int:
    if isinstance(given, str) and given.strip().isdecimal():
        return int(given)
    if isinstance(given, bool) or not hasattr(given, "__index__") or given < 0:
        raise InvalidArgument(f"{what} must be a number from 0, not {given!r}")
    return operator.index(given)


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
