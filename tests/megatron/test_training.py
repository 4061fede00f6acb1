"""Whole training runs through the launcher."""

import importlib.util
import re
import sys

import pytest

from megatron_integration.__main__ import main

from ..programs import run_python, run_ranks

pytestmark = pytest.mark.megatron

ONE_MOVER = ["cpu", "cuda-tma"]
MODEL = """
    --num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 32
    --max-position-embeddings 32 --tokenizer-type NullTokenizer --vocab-size 256
    --num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 64 --moe-router-dtype fp32
    --expert-model-parallel-size 4 --micro-batch-size 4 --global-batch-size 16
    --train-iters 12 --lr 3e-3 --lr-decay-style constant --log-interval 1
    --eval-iters 0 --eval-interval 1000 --num-workers 0 --hidden-dropout 0 --attention-dropout 0
    --transformer-impl local --disable-bias-linear --no-masked-softmax-fusion --no-bias-gelu-fusion
    --no-bias-dropout-fusion --no-rope-fusion --no-persist-layer-norm
    --no-gradient-accumulation-fusion
"""


def pretrain(backend, dispatcher, *more, script="tests/programs/pretrain.py"):
    launcher, options = ([], ["--bf16"])
    if backend == "cpu":
        launcher, options = (["--cpu"], ["--distributed-backend", "gloo"])
    output = run_ranks(
        4,
        *["-m", "megatron_integration", *launcher, "--report-every=5", script],
        *[*MODEL.split(), *options, *more, "--moe-token-dispatcher-type", dispatcher],
        NCCL_SOCKET_IFNAME="lo",
        NCCL_IB_DISABLE="1",
    ).stdout
    losses = [float(loss) for loss in re.findall(r"lm loss: (\S+)", output)]
    print(dispatcher, losses)
    assert output.count("hybrid-ep over 5 steps") == len(losses) // 5 * (dispatcher == "hybrid_ep")
    return set(re.findall(r"^dispatcher: (\w+Dispatcher)", output, re.MULTILINE)), losses


@pytest.mark.ranks(backends=ONE_MOVER)
@pytest.mark.slow
def test_pretrain_follows_alltoall(backend):
    if not importlib.util.find_spec("megatron.training"):
        pytest.skip("this megatron-core has no megatron.training")
    dispatchers, losses = pretrain(backend, "hybrid_ep")
    assert dispatchers == {"HybridEPTokenDispatcher"}
    assert len(losses) == 12 and losses[-1] < 0.8 * losses[0]
    dispatchers, right = pretrain(backend, "alltoall")
    assert dispatchers == {"MoEAlltoAllTokenDispatcher"}
    assert losses == pytest.approx(right, rel=1e-4 if backend == "cpu" else 5e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "names", [("hybrid_ep", "alltoall"), ("alltoall", "hybrid_ep")], ids="-".join
)
def test_pretrain_resumes_under_the_other_dispatcher(names, tmp_path):
    if not importlib.util.find_spec("megatron.training"):
        pytest.skip("this megatron-core has no megatron.training")
    _, whole = pretrain("cpu", names[0], "--save", tmp_path, "--save-interval", "6")
    dispatchers, rest = pretrain("cpu", names[1], "--load", tmp_path, "--ckpt-step", "6")
    assert (dispatchers == {"HybridEPTokenDispatcher"}) == (names[1] == "hybrid_ep")
    assert len(whole) == 12 and rest == pytest.approx(whole[6:], rel=1e-4)


@pytest.mark.ranks(backends=ONE_MOVER)
@pytest.mark.slow
def test_pretrain_restarts_in_process(backend, tmp_path):
    """A rank fails in step 8, and the job goes back to step 6's checkpoint."""
    for package in ("megatron.training", "nvidia_resiliency_ext"):
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    _, whole = pretrain(backend, "hybrid_ep")
    _, losses = pretrain(
        backend,
        "hybrid_ep",
        *["--save", tmp_path, "--load", tmp_path, "--save-interval=6"],
        *["--inprocess-restart", "--inprocess-granularity=rank"],
        script="tests/programs/pretrain_with_a_fault.py",
    )
    assert losses == pytest.approx(whole[:7] + whole[6:], rel=1e-4 if backend == "cpu" else 5e-3)


def test_the_demo_learns_a_file(tmp_path):
    data = tmp_path / "my text.txt"
    data.write_text("Größe ändert nichts an der Sache. " * 20, encoding="utf-16")
    options = ["--cpu", "--ranks=2", "--steps=10", "--fp8", "--data", data]
    output = run_python("scripts/demo.py", *options).stdout
    first, last = re.findall(r"^ +\d+ +(\S+) +\S+ +(\S+)$", output, re.MULTILINE)
    assert float(last[0]) < 0.7 * float(first[0])
    assert "hybrid_ep follows alltoall" in output
    assert last[0] != last[1] and "off, within 1%" in output


@pytest.mark.parametrize(("content", "message"), [(None, "not a file"), (b"hi", "has 2 bytes")])
@pytest.mark.slow
def test_the_demo_refuses_useless_data(tmp_path, content, message):
    if content:
        (tmp_path / "data").write_bytes(content)
    result = run_python("scripts/demo.py", "--data", tmp_path / "data", check=False)
    assert result.returncode == 2 and message in result.stderr


@pytest.mark.slow
def test_the_launchers_flags_outlast_a_scripts_own_install(tmp_path):
    script = tmp_path / "script.py"
    flags = "m.HybridEPTokenDispatcher._fp8_dispatch, m.HybridEPTokenDispatcher._timeout"
    script.write_text(f"import megatron_integration as m; m.install(); print({flags})")
    output = run_python(
        "-m", "megatron_integration", "--fp8-dispatch", "--timeout=7", script
    ).stdout
    assert output.split()[-2:] == ["True", "7.0"]


def test_the_deep_ep_flag_provides_deep_ep_and_leaves_megatron_alone(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, deep_ep\n"
        "print(deep_ep.HybridEPBuffer.__module__, 'megatron' in sys.modules, *sys.argv[1:])"
    )
    output = run_python("-m", "megatron_integration", "--deep-ep", script, "--timeout").stdout
    assert re.fullmatch(r"hybrid_ep\.compat\S* False --timeout\n", output)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--timeout=0", "must be positive"),
        ("--timeout=nan", "must be positive"),
        ("--deep-ep --timeout=5", "--deep-ep does not install"),
        ("--deep-ep --fp8-dispatch", "--deep-ep does not install"),
        ("--deep-ep --report-every=0", "--deep-ep does not install"),
    ],
)
def test_the_launcher_refuses_wrong_flags(monkeypatch, capsys, flags, message):
    monkeypatch.setattr(sys, "argv", ["launcher", *flags.split(), "nowhere.py"])
    with pytest.raises(SystemExit):
        main()
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_launcher_names_a_missing_script():
    result = run_python("-m", "megatron_integration", "nowhere.py", "--lr", "1", check=False)
    assert result.returncode == 2 and "there is no script nowhere.py" in result.stderr


@pytest.mark.slow
def test_install_beside_a_transformer_engine_that_cannot_be_imported(tmp_path):
    (tmp_path / "transformer_engine.py").write_text("raise RuntimeError('an empty meta package')")
    program = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import megatron_integration as m"
    result = run_python("-c", f"{program}; m.install()")
    assert "Treating Transformer Engine as absent: an empty meta package" in result.stderr
