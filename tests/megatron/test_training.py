"""Whole training runs through the launcher."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from packaging.version import Version

from hybrid_ep._tools.bench import mps
from megatron_integration.__main__ import main

from ..harness import transport_on
from ..programs import ROOT, run_python, run_ranks

pytestmark = pytest.mark.megatron

ONE_MOVER = ["cpu", "cuda-tma"]
MODEL = """
    --num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 32
    --max-position-embeddings 32 --tokenizer-type NullTokenizer --vocab-size 256
    --num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 64 --moe-router-dtype fp32
    --expert-model-parallel-size 4 --micro-batch-size 4 --global-batch-size 16
    --train-iters 12 --lr 3e-3 --lr-decay-style constant --log-interval 1
    --eval-iters 0 --eval-interval 1000 --num-workers 0 --hidden-dropout 0 --attention-dropout 0
    --disable-bias-linear --no-gradient-accumulation-fusion
"""
WITHOUT_TRANSFORMER_ENGINE = """
    --transformer-impl local --no-masked-softmax-fusion --no-bias-gelu-fusion
    --no-bias-dropout-fusion --no-rope-fusion --no-persist-layer-norm --position-embedding-type rope
"""
# With weights this large, rows at the wrong tokens move the loss by more than the tolerance.
WITH_TRANSFORMER_ENGINE = """
    --hidden-size 256 --moe-ffn-hidden-size 256 --seq-length 128 --max-position-embeddings 128
    --swiglu --moe-grouped-gemm --expert-model-parallel-size 2 --train-iters 6
    --init-method-std 0.1 --lr 3e-4
"""
PARTLY = "--cuda-graph-scope attn moe_router moe_preprocess"
PADDED = "--moe-expert-capacity-factor 1.0 --moe-pad-expert-input-to-capacity"
RECIPES = {
    "bf16": "",
    "blockwise FP8": "--fp8-format e4m3 --fp8-recipe blockwise",
    "1F1B overlap": "--overlap-moe-expert-parallel-comm --delay-wgrad-compute",
    "partial graphs": f"--cuda-graph-impl transformer_engine {PARTLY}",
    "whole graphs": f"--cuda-graph-impl transformer_engine {PADDED}",
    "partial local graphs": f"--cuda-graph-impl local {PARTLY}",
    "whole local graphs": f"--cuda-graph-impl local {PADDED}",
    "tensor parallel": """--tensor-model-parallel-size 2 --sequence-parallel
        --expert-tensor-parallel-size 1""",
    "offloading": """--fine-grained-activation-offloading --offload-modules expert_fc1 moe_act
        --min-offloaded-tensor-size 1024""",
    "DeepSeek": """--normalization RMSNorm --position-embedding-type rope --mtp-num-layers 1
        --moe-router-score-function sigmoid --moe-router-enable-expert-bias
        --moe-router-num-groups 2 --moe-router-group-topk 1 --moe-router-topk-scaling-factor 2.5
        --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 1e-4
        --moe-shared-expert-intermediate-size 256 --moe-shared-expert-overlap""",
}


def pretrain(
    backend,
    dispatcher,
    *more,
    script="tests/programs/pretrain.py",
    model=WITHOUT_TRANSFORMER_ENGINE,
    ranks=4,
    flags=(),
    **environment,
):
    output = launch(backend, dispatcher, more, script, model, ranks, flags, environment)
    losses = logged("lm loss", output)
    print(dispatcher, losses)
    is_ours, starts = dispatcher == "hybrid_ep", 1 + ("--inprocess-restart" in more)
    assert output.count(f" moves the tokens: 1 node(s) x {ranks} rank(s)") == starts * is_ours
    assert bool(re.search(r"moe_flex_dispatcher_backend \.+ hybridep", output)) == is_ours
    assert output.count("hybrid-ep over 5 steps") == len(losses) // 5 * is_ours
    return set(re.findall(r"^dispatcher: (\w+Dispatcher)", output, re.MULTILINE)), losses


@contextlib.contextmanager
def ranks_at_once(backend):
    """Their environment. Taking turns on a GPU, they would spend milliseconds on a collective."""
    shares = backend != "cpu" and torch.cuda.device_count() == 1
    with mps.daemon() if shares else contextlib.nullcontext() as client:
        yield {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"} | (client or {})


def launch(backend, dispatcher, more, script, model, ranks, flags, environment):
    launcher, options = ([], ["--bf16"])
    if backend == "cpu":
        launcher, options = (["--cpu"], ["--distributed-backend", "gloo"])
    with ranks_at_once(backend) as usual:
        return run_ranks(
            ranks,
            *["-m", "megatron_integration", *launcher, *flags, "--report-every=5", script],
            *[*(MODEL + model).split(), *options, *more, "--moe-token-dispatcher-type", dispatcher],
            **usual | environment,
        ).stdout


def logged(name, output):
    return [float(value) for value in re.findall(rf"{name}: (\S+)", output)]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_with_transformer_engine_follows_alltoall(recipe):
    needs_transformer_engine(fp8="FP8" in recipe)
    if not importlib.util.find_spec("megatron.training"):
        pytest.skip("this megatron-core has no megatron.training")
    script, their_recipe = "pretrain", recipe
    if recipe == "partial local graphs":
        # In 0.21, alltoall itself trips an assertion on the device in the first step that replays.
        script, their_recipe = "pretrain_moe_layers", "bf16"
    train = functools.partial(
        pretrain,
        "cuda",
        script=f"tests/programs/{script}.py",
        model=WITH_TRANSFORMER_ENGINE,
        ranks=2,
        flags=["--fp8"] * ("FP8" in recipe),
        CUDA_DEVICE_MAX_CONNECTIONS="1" if recipe == "tensor parallel" else "8",
        NVTE_CPU_OFFLOAD_V1="1",
        # Megatron's compiled fusions take longer than the training, so only one recipe has them.
        TORCHDYNAMO_DISABLE=str(int(recipe != "bf16")),
    )
    with ThreadPoolExecutor() as pool:
        ours = pool.submit(train, "hybrid_ep", *RECIPES[recipe].split())
        theirs = pool.submit(train, "alltoall", *RECIPES[their_recipe].split())
    (dispatchers, losses), (_, right) = ours.result(), theirs.result()
    assert dispatchers == {"HybridEPTokenDispatcher"}
    assert len(losses) == 6 and losses[-1] < 0.9 * losses[0]
    assert losses == pytest.approx(right, rel=1e-2 if "FP8" in recipe else 5e-3)


# Its router stays skewed for all the steps, whatever the expert bias does against it. At a higher
# learning rate, so small a model turns any change of rounding into a gap.
TO_BALANCE = """
    --expert-model-parallel-size 4 --global-batch-size 32 --lr 1e-4 --swiglu
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias
    --moe-router-bias-update-rate 1e-4 --moe-shared-expert-intermediate-size 128
    --overlap-grad-reduce
"""
SHARDED = ["--use-distributed-optimizer", "--overlap-param-gather"]
BALANCED_RECIPES = {
    "bf16": "",
    "blockwise FP8": RECIPES["blockwise FP8"] + " --overlap-moe-expert-parallel-comm",
    "FP8 params": f"{RECIPES['blockwise FP8']} --fp8-param-gather {RECIPES['1F1B overlap']}",
    "recompute": "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
    "partial graphs": RECIPES["partial graphs"],
    "offloading": RECIPES["offloading"],
}


def train_skewed(backend, nodes, *more, recipe="bf16", steps=100):
    """Losses and gradient norms. With spare experts in so many nodes, or with 0 under alltoall.

    On the CPU it has `SequentialMLP` in fp32, and on a GPU Transformer Engine's grouped experts.
    """
    if not importlib.util.find_spec("megatron.training"):
        pytest.skip("this megatron-core has no megatron.training")
    model = WITHOUT_TRANSFORMER_ENGINE + " --no-bias-swiglu-fusion"
    if backend != "cpu":
        model = WITH_TRANSFORMER_ENGINE
    flags = ["--spare-experts=2", "--min-replica-rows=0", f"--ranks-per-node={4 // (nodes or 1)}"]
    output = launch(
        backend,
        "hybrid_ep" if nodes else "alltoall",
        [f"--train-iters={steps}", *more],
        "tests/programs/pretrain_skewed.py",
        model + TO_BALANCE + BALANCED_RECIPES[recipe],
        4,
        flags,
        {"NVTE_CPU_OFFLOAD_V1": "1", "TORCHDYNAMO_DISABLE": "1"},
    )
    if nodes:
        assert f" moves the tokens: {nodes} node(s) x {4 // nodes} rank(s)" in output
        imbalances = re.findall(r"Imbalance (\S+) .*, from (\S+) before balancing", output)
        assert imbalances and all(float(a) < 0.85 * float(b) for a, b in imbalances), imbalances
    return logged("lm loss", output), logged("grad norm", output)


def assert_follows(backend, ours, theirs, recipe="bf16"):
    """Megatron logs norms to three decimals."""
    print(ours, theirs)
    loss, norm = (1e-4, 2e-3) if backend == "cpu" else (1e-2 if "FP8" in recipe else 5e-3, 3e-2)
    assert ours[0] == pytest.approx(theirs[0], rel=loss)
    assert ours[1] == pytest.approx(theirs[1], rel=norm)


@pytest.mark.ranks(backends=ONE_MOVER)
@pytest.mark.slow
def test_balanced_training_follows_alltoall_in_one_node_and_in_two(backend):
    if backend != "cpu":
        needs_transformer_engine()
    with ThreadPoolExecutor(1 if backend == "cpu" else 3) as pool:
        right, *runs = pool.map(lambda nodes: train_skewed(backend, nodes, *SHARDED), (0, 1, 2))
    assert len(right[0]) == len(right[1]) == 100 and right[0][-1] < 0.9 * right[0][0]
    for ours in runs:
        assert_follows(backend, ours, right)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("recipe", list(BALANCED_RECIPES)[1:])
def test_a_balanced_recipe_follows_alltoall(recipe):
    needs_transformer_engine(fp8="FP8" in recipe)
    train = functools.partial(train_skewed, "cuda", recipe=recipe, steps=10)
    with ThreadPoolExecutor() as pool:
        ours, right = pool.map(lambda nodes: train(nodes, *SHARDED), (1, 0))
    assert len(right[0]) == len(right[1]) == 10
    assert_follows("cuda", ours, right, recipe)


@pytest.mark.ranks(backends=ONE_MOVER)
@pytest.mark.slow
@pytest.mark.parametrize("order", [(1, 0), (0, 1)], ids=["then off", "then on"])
def test_balanced_training_resumes_with_the_other_setting(backend, order, tmp_path):
    if backend != "cpu":
        needs_transformer_engine()
    # Megatron cannot load a distributed optimizer's state into torch's own Adam.
    sharded = SHARDED * (backend != "cpu")
    train = functools.partial(train_skewed, backend, steps=12)
    whole = train(order[0], *sharded, "--save", tmp_path, "--save-interval=6")
    losses, norms = train(order[1], *sharded, "--load", tmp_path, "--ckpt-step=6")
    assert len(losses) == 6
    assert_follows(backend, (step_by_step(losses), norms), (whole[0][6:], whole[1][6:]))


def step_by_step(losses):
    """Before 0.20, the second loss that a run logs is the mean of its first two."""
    if Version(importlib.metadata.version("megatron-core")).release >= (0, 20):
        return losses
    return [losses[0], 2 * losses[1] - losses[0], *losses[2:]]


def needs_transformer_engine(fp8=False):
    """Without importing it into this process, which must stay free to fork."""
    if not importlib.util.find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    trial = "import torch, transformer_engine.pytorch as te"
    trial += "; has, why = te.is_fp8_block_scaling_available(True); assert has, why" * fp8
    if (tried := run_python("-c", trial, check=False)).returncode:
        pytest.skip(f"Transformer Engine cannot run this: {tried.stderr.splitlines()[-1]}")


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.slow
def test_our_movers_run_beside_transformer_engines_gemms():
    """With so many tokens that even a slow host launches its kernels ahead of the GPU."""
    needs_transformer_engine()
    script = ("scripts/profile_overlap.py", "--micro-batch-size=32", "--seq-length=512")
    output = run_python(*script, CUDA_DEVICE_MAX_CONNECTIONS="32").stdout
    print(output)
    beside = {
        name: int(share) for name, share in re.findall(r"(?m)^(.+): .* (\d+)% beside", output)
    }
    assert beside["No overlap"] == 0
    assert beside["1F1B overlap"] >= 25
    assert beside["1F1B overlap"] > beside["1F1B overlap on every SM"]


@pytest.mark.slow
def test_the_profile_of_the_overlap_on_the_cpu():
    script = ("scripts/profile_overlap.py", "--cpu", "--micro-batch-size=2")
    output = run_python(*script, GLOO_SOCKET_IFNAME="lo").stdout
    assert re.findall(r"(\d+)% beside", output) == ["0"] * 4  # there, one thing runs at a time


def test_the_share_of_time_beside_other_kernels(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    share_beside = importlib.import_module("profile_overlap").share_beside
    gemms = [(35, 50), (0, 4), (2, 6), (3, 5)]  # several streams run the experts' at once
    assert share_beside([(0, 10), (30, 40)], gemms) == (6 + 5) / 20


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
    assert len(whole) == 12 and step_by_step(rest) == pytest.approx(whole[6:], rel=1e-4)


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
    losses[7:] = step_by_step(losses[7:])
    assert losses == pytest.approx(whole[:7] + whole[6:], rel=1e-4 if backend == "cpu" else 5e-3)


@pytest.mark.slow
def test_the_comparison_of_megatron_lms_own_script(tmp_path):
    if not (checkout := os.environ.get("MEGATRON_LM")):
        pytest.skip("needs a checkout of Megatron-LM, named by MEGATRON_LM")
    command = ["scripts/compare_training.py", checkout, tmp_path / "curves", "--cpu", "--steps=8"]
    assert run_python(*command).stdout.count("within 1%") == 2
    runs = json.loads((tmp_path / "curves.json").read_text())["losses"]
    assert [len(losses) for losses in runs.values()] == [8] * 3
    assert len({tuple(losses) for losses in runs.values()}) == 3
    assert "hybrid_ep with FP8" in (tmp_path / "curves.svg").read_text()


def test_the_demo_learns_a_file(tmp_path):
    data = tmp_path / "my text.txt"
    data.write_text("Größe ändert nichts an der Sache. " * 20, encoding="utf-16")
    options = ["--cpu", "--ranks=2", "--steps=10", "--fp8", "--data", data]
    options += ["--ranks-per-node=1", "--transport=gloo"]
    output = run_python("scripts/demo.py", *options).stdout
    first, last = re.findall(r"^ +\d+ +(\S+) +\S+ +(\S+)$", output, re.MULTILINE)
    assert float(last[0]) < 0.7 * float(first[0])
    assert "hybrid_ep follows alltoall" in output
    assert "2 node(s) x 1 rank(s), transport gloo" in output
    assert last[0] != last[1] and "off, within 1%" in output


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("nodes", [2])  # by which pytest's --transport chooses it
def test_the_demo_follows_alltoall_between_nodes(nodes):
    transport = transport_on("cuda") or "nccl"
    options = [f"--ranks-per-node={4 // nodes}", f"--transport={transport}"]
    with ranks_at_once("cuda") as environment:
        output = run_python("scripts/demo.py", *options, **environment).stdout
    print(output)
    assert f"{nodes} node(s) x {4 // nodes} rank(s), transport {transport}" in output
    assert "hybrid_ep follows alltoall" in output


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
    options = "m._options.current.fp8_dispatch, m._options.current.timeout"
    script.write_text(f"import megatron_integration as m; m.install(); print({options})")
    output = run_python(
        "-m", "megatron_integration", "--fp8-dispatch", "--timeout=7", script
    ).stdout
    assert output.split()[-2:] == ["True", "7.0"]


USES_THE_ALIAS = """
import sys
from megatron.core.transformer import TransformerConfig
sizes = dict(num_layers=1, hidden_size=8, num_attention_heads=1, num_moe_experts=2)
config = TransformerConfig(**sizes, moe_token_dispatcher_type="hybrid_ep")
print(config.moe_flex_dispatcher_backend, __name__, *sys.argv)
"""


@pytest.mark.slow
def test_the_launcher_starts_a_module(tmp_path):
    (package := tmp_path / "trainer").mkdir()
    (package / "__init__.py").write_text(USES_THE_ALIAS)  # which must not be imported too early
    (module := package / "train.py").write_text("from . import config\n" + USES_THE_ALIAS)
    command = ["-m", "megatron_integration", "--timeout=7", "-m", "trainer.train", "-m", "--cpu"]
    output = run_ranks(1, *command, cwd=tmp_path).stdout
    assert output.endswith(f"hybridep __main__ {module} -m --cpu\n")


@pytest.mark.slow
def test_importing_auto_installs():
    output = run_python("-c", "import megatron_integration.auto" + USES_THE_ALIAS).stdout
    assert output.endswith("hybridep __main__ -c\n")


def test_the_deep_ep_flag_provides_deep_ep_and_leaves_megatron_alone(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, deep_ep\n"
        "print(deep_ep.HybridEPBuffer.__module__, 'megatron' in sys.modules, *sys.argv[1:])"
    )
    output = run_python("-m", "megatron_integration", "--deep-ep", script, "--timeout").stdout
    assert re.fullmatch(r"hybrid_ep\.compat\S* False --timeout\n", output)


def test_the_deep_ep_flag_passes_on_the_timeout_and_the_transport(monkeypatch, tmp_path):
    (script := tmp_path / "script.py").touch()
    given = {}
    monkeypatch.setattr("hybrid_ep.compat.install", given.update)
    monkeypatch.setattr("megatron_integration.__main__.abort_with_nccl", lambda: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    flags = ["--deep-ep", "--timeout=5", "--transport=gin"]
    monkeypatch.setattr(sys, "argv", ["launcher", *flags, str(script)])
    main()
    assert given == {"timeout": 5, "transport": "gin"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--timeout=0", "must be positive"),
        ("--timeout=nan", "--timeout must be positive"),
        ("--ranks-per-node=0", "--ranks-per-node must be at least 1"),
        ("--report-every=-1", "--report-every must be at least 0"),
        ("--spare-experts=-1", "--spare-experts must be at least 0"),
        ("--min-replica-rows=-1", "--min-replica-rows must be at least 0"),
        ("--deep-ep --spare-experts=2", "--deep-ep does not install"),
        ("-m", "there is no module nowhere.py"),
        ("--deep-ep --ranks-per-node=2", "--deep-ep does not install"),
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
