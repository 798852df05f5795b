"""A message whose size does not fit a signed 32-bit number."""

import numpy as np
import psutil
import pytest

from faults.processes import MIB, spawn_client, spawn_server

SIZE_BYTES = 2049 * MIB
NEEDED_BYTES = 5 * SIZE_BYTES
SLOWEST = 500  # In seconds. A busy virtual machine takes over a minute to supply so many pages.


def echo_a_ramp(pipe, client):
    ramp = np.arange(SIZE_BYTES // 8)
    back, end = client.echo((ramp, "end"), timeout=SLOWEST)
    assert (back.shape, end) == (ramp.shape, "end")
    pieces = zip(np.split(back, 2049), np.split(ramp, 2049), strict=True)
    assert all(np.array_equal(got, sent) for got, sent in pieces)


@pytest.mark.timeout(2 * SLOWEST)
@pytest.mark.parametrize("link", ["shm", "tcp", "tls"], indirect=True)  # One for each kind of link.
def test_message_above_2_gib_arrives_whole_in_both_directions(rig):
    if psutil.virtual_memory().available < NEEDED_BYTES:
        pytest.skip(f"this needs {NEEDED_BYTES >> 30} GiB of free memory")
    server = spawn_server(rig)
    client = spawn_client(rig, echo_a_ramp, server.address)
    client.pipe.poll(SLOWEST)  # Returns when it ends.
    client.finish()
