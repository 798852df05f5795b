"""Running a command to its end."""

import subprocess


def run(*command, **options):
    """Returns its output and errors as one text, and fails with them if it does."""
    done = subprocess.run(
        [str(word) for word in command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout
