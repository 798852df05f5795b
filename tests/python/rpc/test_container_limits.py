"""Defaults follow a cgroup's limits. The kernel's files are mocked in a mount namespace."""

import os
import subprocess
import sys

import numpy as np
import pytest
from support import HERE, PATIENCE, Child

import tensorferry as ferry

UNSHARE = ("unshare", "--mount", "--map-root-user", "sh", "-ec")
MOCK = 'for name in cgroup mountinfo; do mount --bind "$0/$name" /proc/$$/$name; done; exec "$@"'


def check_the_defaults():
    assert ferry._native.core_count() == 1
    with ferry.Session(ferry.Executor(), timeout=PATIENCE) as session:
        assert session.put(np.ones(30 << 20, "uint8")).numpy().all()
        with pytest.raises(ferry.ResourceExhausted, match=f"{32 << 20} bytes"):
            session.put(np.ones(33 << 20, "uint8")).numpy()


def test_limits_of_an_ancestor_size_the_cores_and_the_executor(tmp_path):
    (tmp_path / "cgroup").write_text("0::/pod/app\n")
    (tmp_path / "mountinfo").write_text(f"30 27 0:26 / {tmp_path} rw - cgroup2 cgroup2 rw\n")
    (tmp_path / "pod" / "app").mkdir(parents=True)
    (tmp_path / "pod" / "memory.max").write_text(f"{64 << 20}\n")
    (tmp_path / "pod" / "cpu.max").write_text("50000 100000\n")
    try:
        subprocess.run([*UNSHARE, MOCK, tmp_path, "true"], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"a mount namespace needs unshare and permission: {error}")
    source = f"import {__name__} as module; module.check_the_defaults()"
    with Child(*UNSHARE, MOCK, tmp_path, sys.executable, "-c", source, cwd=HERE) as child:
        child.finish()


def test_cores_are_those_of_the_affinity():
    usable = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(usable)})
    try:
        assert ferry._native.core_count() == 1
    finally:
        os.sched_setaffinity(0, usable)
