"""Starts the ranks of a job with the real launchers, on loopback."""

import os
import sys

from support import Child

LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


def torchrun(count, *script):
    """Runs a script and its arguments. The result is a `Child`."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return Child(*command, *map(str, script), env=os.environ | LOOPBACK)


def mpirun(count, *script):
    """The same with Open MPI."""
    command = ["mpirun", "--oversubscribe", "--bind-to", "none", "-n", str(count), sys.executable]
    return Child(*command, *map(str, script), env=os.environ | LOOPBACK)
