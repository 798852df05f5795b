"""A cluster from the ranks of a group."""

from collections.abc import Mapping
from typing import Any

from tensorferry._base.errors import InvalidArgument
from tensorferry._cluster.jobs import Address, Jobs, Task, check_jobs, check_number


def assign_ranks(counts: Mapping[str, int | None], world_size: int) -> list[Task]:
    """The task of each rank. A count of None takes the ranks that the others leave."""
    if not isinstance(counts, Mapping):
        raise TypeError(f'jobs is like {{"ps": 2, "worker": None}}, not a {type(counts).__name__}')
    fixed = {
        job: check_number(count, f"the count for {job!r}")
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


def join_ranks(tasks: list[Task], ranks: list[dict[str, Any]]) -> Jobs:
    """The jobs, from what each rank has told the others of its address, host and tasks."""
    jobs: dict[str, dict[int, Address]] = {}
    for number, (task, rank) in enumerate(zip(tasks, ranks, strict=True)):
        if rank["tasks"] != ranks[0]["tasks"]:
            raise InvalidArgument(f"ranks 0 and {number} gave from_group different jobs")
        jobs.setdefault(task.job, {})[task.number] = rank["address"]
    if len({rank["host"] for rank in ranks} - {""}) > 1:
        raise InvalidArgument('ranks on several hosts need listen="0.0.0.0:0" and a token')
    return check_jobs(jobs)
