"""The tasks of a cluster: checking their addresses, and finding them by name."""

import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from tensorferry._base.errors import InvalidArgument, NotFound
from tensorferry._client.client import Client
from tensorferry._cluster.device_names import JOB_NAME, LOCAL_JOB, DeviceName, parse_device_name

LOCAL = "local"  # The address of this process.
EVALUATOR = "evaluator"  # TensorFlow lets this job be missing from the cluster.

Address: TypeAlias = str | os.PathLike[str]
Addresses: TypeAlias = Address | Sequence[Address] | Mapping[int, Address]
Jobs: TypeAlias = dict[str, dict[int, str]]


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


def choose_own_task(jobs: Jobs, given: str | None) -> Task | None:
    tasks = [Task(job, key) for job in jobs for key in jobs[job] if jobs[job][key] == LOCAL]
    if given is not None:
        name = parse_device_name(given)
        if name.job is None:
            raise InvalidArgument(f'task must name a job, as in "/job:ps/task:0", unlike {given!r}')
        tasks.append(find_own_task(jobs, name.job, name.task))
    if len(set(tasks)) > 1:
        listed = " and ".join(map(str, dict.fromkeys(tasks)))
        raise InvalidArgument(
            f'this process can be one task, but "local" or task= make it {listed}'
        )
    return tasks[0] if tasks else None


def tasks_of(jobs: Jobs, job: str) -> list[Task]:
    job = find_job(jobs, job)
    return [Task(job, number) for number in jobs[job]]


def complete_name(jobs: Jobs, own: Task | None, name: DeviceName) -> Task | None:
    """The task that `name` means to the process that is `own`. None is the default session."""
    if name.job is None and name.task is None:
        return None
    if own is not None and name.job in (None, own.job) and name.task in (None, own.number):
        return own
    if name.job == LOCAL_JOB and LOCAL_JOB not in jobs:
        if name.task:
            raise NotFound(f"the job {LOCAL_JOB!r} is this process, and has only task 0")
        return own
    job = name.job or (own and own.job)
    if job is None and len(jobs) > 1:
        listed = ", ".join(map(repr, jobs))
        raise InvalidArgument(f"{str(name)!r} needs a job, as the cluster has {listed}")
    job = find_job(jobs, job or next(iter(jobs)))
    if name.task is None:
        return own if own is not None and own.job == job else tasks_of(jobs, job)[0]
    return find_task(jobs, job, name.task)


def find_chief(jobs: Jobs) -> Task | None:
    by_name = {job.lower(): job for job in jobs}
    others = (name for name in by_name if name not in ("ps", EVALUATOR))
    for name in ("chief", "master", "worker", *others):
        if job := by_name.get(name):
            return Task(job, min(jobs[job]))
    return None


def check_number(given: Any, what: str) -> int:
    if isinstance(given, str) and given.strip().isdecimal():
        return int(given)
    if isinstance(given, bool) or not hasattr(given, "__index__") or given < 0:
        raise InvalidArgument(f"{what} must be a number from 0, not {given!r}")
    return operator.index(given)


def _check_tasks(job: str, addresses: object) -> dict[int, str]:
    addresses = split_addresses(addresses)
    if isinstance(addresses, Mapping):
        numbered = {
            check_number(key, f"a task of {job!r}"): address for key, address in addresses.items()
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
