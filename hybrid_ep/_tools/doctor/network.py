"""What NCCL has chosen for a rail. It has no call that tells, so this reads its log."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from ... import Buffer


@contextlib.contextmanager
def nccl_log() -> Iterator[Path | None]:
    """Before NCCL's first call. None if the user has asked for the log, which then stays theirs."""
    if "NCCL_DEBUG_FILE" in os.environ or os.getenv("NCCL_DEBUG", "").upper() in ("INFO", "TRACE"):
        yield None
        return
    with tempfile.NamedTemporaryFile("r", errors="replace") as file:
        variables = {
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_SUBSYS": "INIT",
            "NCCL_DEBUG_FILE": file.name,
        }
        try:
            with mock.patch.dict(os.environ, variables):
                yield Path(file.name)
        finally:
            sys.stderr.writelines(line for line in file if " NCCL WARN " in line)


def describe_nccl(log: str) -> str:
    """Of the communicator that was made last."""
    networks = re.findall(r"NCCL INFO Using network (.+)", log)
    channels = re.findall(r"(\d+) p2p channels, (\d+) p2p channels per peer", log)
    if not (networks and channels):
        return "NCCL's log names its network and its channels"
    (total, each), network = channels[-1], networks[-1].strip()
    slow = ", which is not RDMA and will be slow" * (network == "Socket")
    return f"NCCL's {network}{slow}; {each} channels for each peer, of {total}"


def describe_network(buffer: Buffer, log: Path | None) -> str:
    """Straight after the buffer is built."""
    if buffer.transport == "nccl":
        return describe_nccl(log.read_text(errors="replace") if log else "")
    if buffer.transport == "gin":
        rail = buffer._exchange._lifetime.rail
        return f"GIN, with puts {rail.engine.puts.kind}"  # type: ignore[union-attr]
    return buffer.transport
