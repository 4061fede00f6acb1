"""The processes, namespaces and profiles that the tests run on."""

import os

TRANSPORT = "HYBRID_EP_TEST_TRANSPORT"  # pytest's --transport, for workers and programs


def transport_on(device):
    return os.environ.get(TRANSPORT) if str(device).startswith("cuda") else None
