"""Jobs on two network namespaces, started by scripts/launch/two_hosts.sh."""

import contextlib
import os
import tempfile

import pytest

from scripts.namespaces import Unavailable, two_hosts

from ..programs import SECONDS, python_path


@contextlib.contextmanager
def hosts_or_skip():
    try:
        with two_hosts() as hosts:
            yield hosts
    except Unavailable as reason:
        pytest.skip(str(reason))


def run_on_two_hosts(ranks, *arguments, **environment):
    """`ranks` has the number on each host. Returns all that the job printed."""
    environment = os.environ | {"PYTHONPATH": python_path()} | environment
    with hosts_or_skip() as hosts, tempfile.TemporaryFile("ab+") as file:
        options = {"environment": environment, "output": file, "seconds": SECONDS}
        try:
            failure = hosts.launch(ranks, list(map(str, arguments)), **options)
        except TimeoutError as error:
            failure = error
        file.seek(0)
        output = file.read().decode(errors="replace")
    assert not failure, f"{failure}\n{output[-12000:]}"
    return output
