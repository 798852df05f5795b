"""Certificates for the tests, made by the openssl command."""

import subprocess
from pathlib import Path
from typing import NamedTuple

LOOPBACK = "DNS:localhost,IP:127.0.0.1,IP:::1"
ECDSA = ("ec", "-pkeyopt", "ec_paramgen_curve:P-256")  # grpcio does not take Ed25519.


class Identity(NamedTuple):
    cert: Path
    key: Path


def issue(directory, name, hosts=LOOPBACK, issuer=None, key=("ed25519",)):
    """A new identity for `hosts`. Without an `issuer` it signs itself, and is its own `ca`."""
    identity = Identity(directory / f"{name}.pem", directory / f"{name}.key")
    command = ["openssl", "req", "-x509", "-newkey", *key, "-noenc", "-subj", f"/CN={name}"]
    command += ["-out", identity.cert, "-keyout", identity.key]
    if hosts:
        command += ["-addext", f"subjectAltName={hosts}"]
    if issuer:
        command += ["-CA", issuer.cert, "-CAkey", issuer.key]
    subprocess.run(command, check=True, capture_output=True)
    return identity
