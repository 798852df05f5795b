"""The certificate that both sides of a TLS row use, made anew for each."""

import subprocess
from pathlib import Path

from bench.links import LOOPBACK
from bench.processes import BenchError

# `c/link_bare.c` knows these names too.
CERT, KEY = "cert.pem", "key.pem"


def make_certificate(directory: Path) -> None:
    """Writes a self-signed certificate for the loopback address, and its key."""
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 1 "
        f"-subj /CN=bench -addext subjectAltName=IP:{LOOPBACK} -out {CERT} -keyout {KEY}"
    )
    try:
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise BenchError("making a certificate needs the openssl command") from None
    except subprocess.CalledProcessError as error:
        raise BenchError(f"openssl made no certificate: {error.stderr.strip()}") from None
