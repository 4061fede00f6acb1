"""Our own communicator: how it is made and ended, with no GPU, and whom a lost peer harms."""

import ctypes
import os
import shutil
import subprocess
import threading
import time
from pathlib import Path

import pytest

from ..programs import run_python

extension = pytest.importorskip("hybrid_ep._C", reason="the extension is not built")
engines = pytest.importorskip("hybrid_ep._cuda.engines")

HOME = os.environ.get("HYBRID_EP_NCCL_HOME")
UNSET = -(2**31)
REMOTE_ERROR, IN_PROGRESS = 6, 7


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if not (HOME and shutil.which("nvcc")):
        pytest.skip("needs nvcc, and NCCL's header in HYBRID_EP_NCCL_HOME")
    library, source = tmp_path_factory.mktemp("nccl") / "fake.so", Path(__file__).parent
    flags = ["-shared", "-Xcompiler=-fPIC", "--cudart=none", f"-I{HOME}/include"]
    subprocess.run(["nvcc", *flags, source / "fake_nccl.cpp", "-o", library], check=True)
    return library


class Fake:
    """A copy of its own, so that its variables are new."""

    def __init__(self, built, home):
        (home / "lib").mkdir()
        self.home, self.path = home, shutil.copy(built, home / "lib" / "libnccl.so.2")
        self._library = ctypes.CDLL(str(self.path))

    def set(self, **variables):
        for name, value in variables.items():
            ctypes.c_int.in_dll(self._library, name).value = value

    def calls(self):
        return ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(self._library, "calls")))

    def communicator(self):
        nccl = extension.Nccl(str(self.path))
        return extension.Communicator(nccl, 1, 3), nccl.make_id()


@pytest.fixture
def fake(built, tmp_path):
    return Fake(built, tmp_path)


@pytest.mark.parametrize(
    ("version", "channels", "host_puts", "expected"),
    [
        (23207, 4, True, (22900, 8, 32, 4, UNSET)),
        (22107, 0, False, (22107, UNSET, UNSET, UNSET, 0)),
    ],
)
def test_nccl_reads_our_config_as_we_mean_it(fake, version, channels, host_puts, expected):
    fake.set(version=version)
    communicator, unique = fake.communicator()
    communicator.join(unique, channels, host_puts)
    communicator.close()
    communicator.abort()
    assert fake.calls().decode() == (
        "init 1 of 3, id 7, magic 1, version {}, blocking 1, blocks {} to {}, name hybrid-ep rail, "
        "channels {}, graphs 2, host puts {};destroy"
    ).format(*expected)


def test_a_second_nccl_calls_itself_and_not_a_global_one(built, fake):
    """Transformer Engine makes torch's global. This is a program, as that cannot be undone."""
    program = f"""if True:
        import ctypes
        from hybrid_ep import _C
        ctypes.c_int.in_dll(ctypes.CDLL("{built}", ctypes.RTLD_GLOBAL), "version").value = 22899
        second = _C.Nccl("{fake.path}")
        assert second.make_id()[0] == second.version % 100 != 99
    """
    run_python("-c", program)


def test_a_rail_has_eight_channels_however_few_its_peers():
    assert [engines.count_channels(nodes) for nodes in (2, 3, 4, 5, 128)] == [8, 4, 4, 0, 0]


def test_an_asynchronous_error_is_heard_and_kept(fake):
    communicator, unique = fake.communicator()
    communicator.join(unique, 0, True)
    assert communicator.poll() == ""
    fake.set(async_result=REMOTE_ERROR)
    assert communicator.poll() == "NCCL: remote: the link is down"
    communicator.abort()
    assert communicator.poll() == "NCCL: remote: the link is down"
    assert fake.calls().endswith(b";(abort)")


@pytest.mark.parametrize("at_once", [True, False], ids=["blocking", "NCCL_COMM_BLOCKING=0"])
def test_a_failed_start_gives_nccls_reason(fake, at_once):
    fake.set(init_result=REMOTE_ERROR if at_once else IN_PROGRESS, async_result=REMOTE_ERROR)
    communicator, unique = fake.communicator()
    with pytest.raises(RuntimeError, match="ncclCommInitRankConfig: remote: the link is down"):
        communicator.join(unique, 0, True)
    communicator.abort()
    assert fake.calls().endswith(b";(abort)")


@pytest.mark.parametrize(
    ("version", "order"), [(22203, b";(abortgave up;)"), (22105, b";gave up;(abort)")]
)
def test_an_abort_ends_a_start_where_nccl_allows_and_never_frees_it_meanwhile(fake, version, order):
    def abort():
        while not fake.calls():
            time.sleep(0.001)
        communicator.abort()
        fake.set(holds_init=0)

    fake.set(holds_init=1, version=version)
    communicator, unique = fake.communicator()
    (thread := threading.Thread(target=abort)).start()
    with pytest.raises(RuntimeError, match="aborted"):
        communicator.join(unique, 0, True)
    thread.join()
    assert fake.calls().endswith(order)


def test_an_abort_before_the_start_keeps_it_from_waiting(fake):
    communicator, unique = fake.communicator()
    communicator.abort()
    with pytest.raises(RuntimeError, match="aborted"):
        communicator.join(unique, 0, True)
    assert not fake.calls()


@pytest.mark.parametrize(
    ("built_with", "found", "reason"),
    [
        (0, 23203, "built without them"),
        (23203, 22809, "built for NCCL 2.32.3, but found 2.28.9"),
        (23203, None, "could not be loaded .*libnccl.so.2"),
    ],
)
def test_where_gin_cannot_be_had_the_cure_is_named(fake, monkeypatch, built_with, found, reason):
    monkeypatch.setattr(extension, "GIN_VERSION", built_with)
    monkeypatch.setenv("HYBRID_EP_NCCL_HOME", str(fake.home if found else fake.home / "nowhere"))
    fake.set(version=found or 0)
    with pytest.raises(RuntimeError, match=f"{reason}.*pip install .*HYBRID_EP_NCCL_HOME"):
        engines.load_nccl("gin")


@pytest.mark.ranks(backends=["cpu", "cuda-tma"], slow=["cpu"])
@pytest.mark.parametrize("nodes", [2])
@pytest.mark.alone
def test_a_lost_peer_harms_no_rank_outside_its_group(backend, nodes):
    output = run_python("tests/programs/bystander.py", backend.split("-")[0]).stdout
    assert "rank 0 lost [1]" in output
    assert "rank 0 lives on" in output and "rank 2 lives on" in output
