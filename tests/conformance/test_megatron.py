"""Megatron 0.21 and 0.16 resume what ckpttool writes, and ckpttool reads what they write."""

import json
import shlex
from typing import NamedTuple

import pytest

import ckpttool
from tests.corpus import Case, case, differing, exported, writable_copy
from tests.formats.megatron.files import chunk_grid, frontier_case, rewrite_common
from tests.judges import judge

FLAT = {"optimizer_format": "dp_reshardable"}
NON_DISTRIBUTED = {"optimizer_format": "non_distributed"}
AWARE = {"use_precision_aware_optimizer": True, "exp_avg_dtype": "bf16"}

# Saved afresh, with settings that no case in `fixtures/` has.
FRESH = {
    "0.21": {
        "interleaved": "--pp 2 --vpp 2 --layers 5 --layout Et|tt|tt|L --bucket-size 1000 --tied --te-order",
        "expert-tp": "--tp 2 --etp 1 --ep 2 --experts 4 --shared-expert-ffn 8",
        "mtp": "--pp 2 --mtp-layers 1",
        # Losses are equal to the bit only on one kind of CPU, so the case that is held to that is made here.
        "gpt2": "--tp 2 --arch gpt2 --kv-heads 4 --vocab 67 --tied --sharding none --steps 3",
        "fp32": "--precision fp32 --sharding none --torch-adam",
        "precision-aware": "--dp 2 --te-order --precision-aware bf16,bf16",
        "stale masters": "--precision fp32 --precision-aware bf16,bf16",
    },
    "0.16": {"uneven": "--pp 2 --layers 3 --last-stage 1 --tied"},
}


class Resume(NamedTuple):
    version: str
    source: str
    options: dict
    job: str
    """How the judged job differs from the case's."""


RESUMES = {
    "tp and pp shrink, dp grows": Resume(
        "0.21", "v021-llama-tp2-pp2", {"tp": 1, "pp": 1, "dp": 2}, "--tp 1 --pp 1 --dp 2"
    ),
    "uneven stages": Resume(
        "0.21", "v021-tied-pp2-vpp2", {"pp_layout": [3, 1], "settings": FLAT}, "--vpp 1 --first-stage 3"
    ),
    "from uneven virtual stages": Resume(
        "0.21", "interleaved", {"pp": 1, "tp": 2}, "--pp 1 --tp 2 --vpp 1 --layout ''"
    ),
    "vpp grows, with a layout": Resume(
        "0.21",
        "uneven",
        {"pp": 2, "pp_layout": [1, 1, 1, 0], "settings": FLAT},
        "--vpp 2 --last-stage 0 --layout Et|t|t|L",
    ),
    "from legacy files": Resume("0.21", "v021-legacy-tp2-pp2", {"tp": 1}, "--tp 1 --format torch_dist"),
    "from flattened chunks, pp grows": Resume(
        "0.21", "v012-llama-tp2-dp2-flattened", {"tp": 1, "pp": 2, "dp": 1}, "--tp 1 --pp 2 --dp 1"
    ),
    "ep shrinks to 1": Resume("0.21", "v021-moe-dp2-ep2", {"ep": 1, "dp": 1}, "--ep 1 --dp 1"),
    "ep grows from 1, fp16": Resume(
        "0.21", "v021-qwen2-moe-fp16", {"ep": 2, "dp": 2, "settings": FLAT}, "--ep 2 --dp 2"
    ),
    "non-distributed experts": Resume(
        "0.21", "v021-mixtral-legacy-ep2", {"ep": 1, "dp": 1}, "--ep 1 --dp 1 --format torch_dist"
    ),
    "expert tp grows": Resume(
        "0.21", "expert-tp", {"ep": 1, "settings": FLAT | {"expert_tensor_parallel_size": 2}}, "--ep 1 --etp 2"
    ),
    "frozen parameters": Resume(
        "0.21", "v021-qwen3-moe-uneven-frozen", {"pp": 1, "settings": FLAT}, "--pp 1 --first-stage 0"
    ),
    "other order and buckets": Resume(
        "0.21",
        "v021-te-order-tp2-dp2-buckets",
        {"tp": 1, "settings": FLAT | {"parameter_order": "local", "ddp_bucket_size": 700}},
        "--tp 1 --no-te-order --bucket-size 700",
    ),
    "to the non-distributed optimizer": Resume(
        "0.21",
        "v016-tied-pp2-dp2-gather-scatter",
        {"pp": 1, "dp": 1, "settings": NON_DISTRIBUTED},
        "--pp 1 --dp 1 --sharding none",
    ),
    "torch's Adam, in fp32": Resume("0.21", "fp32", {"tp": 2}, "--tp 2"),
    "vocabulary padding is held": Resume(
        "0.21",
        "v021-gpt2-tp2-nondistributed",
        {"tp": 1, "settings": {"make_vocab_size_divisible_by": 16, "optimizer_format": "fully_reshardable"}},
        "--tp 1 --vocab-multiple 16 --sharding fully_reshardable",
    ),
    "into the precision-aware optimizer": Resume(
        "0.21",
        "v021-llama-tp2-pp2",
        {"tp": 1, "pp": 1, "dp": 2, "settings": AWARE},
        "--tp 1 --pp 1 --dp 2 --precision-aware bf16,fp32",
    ),
    "out of the precision-aware optimizer": Resume(
        "0.21",
        "precision-aware",
        {"dp": 1, "settings": {"use_precision_aware_optimizer": False}},
        "--dp 1 --precision-aware '' --sharding fully_reshardable",
    ),
    "mtp": Resume("0.21", "mtp", {"pp": 1}, "--pp 1"),
    "rng follows dp": Resume("0.21", "v021-qwen2-moe-fp16", {"dp": 2}, "--dp 2 --rng"),
    "0.16 takes 0.21's, tp grows": Resume("0.16", "v021-tied-pp2-vpp2", {"pp": 1, "tp": 2}, "--pp 1 --vpp 1 --tp 2"),
    "0.16 takes flat buffers and rng": Resume("0.16", "uneven", {"dp": 2, "settings": FLAT}, "--dp 2 --rng"),
    "0.16 takes experts": Resume("0.16", "v021-moe-dp2-ep2", {"pp": 2, "ep": 1, "dp": 1}, "--pp 2 --ep 1 --dp 1"),
}
# By way of another framework: the case, the format in between, the way back, and how the judged job differs.
DETOURS = {
    "Qwen2-MoE from Hugging Face": ("v021-qwen2-moe-fp16", "hf", {"dp": 2, "ep": 2}, "--dp 2 --ep 2 --weights-only"),
    "GPT-2 with its optimizer from DCP": (
        "gpt2",
        "dcp",
        {"tp": 2, "like": case("megatron/v021-gpt2-tp2-nondistributed").checkpoint},
        "--no-rng --loss-tolerance 0",
    ),
}
# Each is the fp16 case with one thing lost, and what the judge must then say.
CONTROLS = {
    "RNG state of pp 0, tp 0: not restored": {"no_save_rng": True},
    "consumed samples: 24, not 36": {"consumed_train_samples": 24},
}


def run_batch(version, commands, scratch):
    """{name: [exit code, output]}."""
    (scratch / "commands.json").write_text(json.dumps({name: list(map(str, c)) for name, c in commands.items()}))
    return json.loads(judge(f"megatron-{version}", "megatron/batch.py", scratch / "commands.json").splitlines()[-1])


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    for version, saves in FRESH.items():
        commands = {name: ["save.py", root / name, *shlex.split(flags)] for name, flags in saves.items()}
        for code, output in run_batch(version, commands, root).values():
            assert code == 0, output
    return {name: Case(root / name) for saves in FRESH.values() for name in saves}


@pytest.fixture(scope="module")
def verdicts(fresh, tmp_path_factory):
    root = tmp_path_factory.mktemp("resharded")
    commands = {version: {} for version in FRESH}
    for index, (name, resume) in enumerate(RESUMES.items()):
        source, output = fresh.get(resume.source) or case(f"megatron/{resume.source}"), root / str(index)
        ckpttool.reshard(source.checkpoint, output, **resume.options)
        commands[resume.version][name] = ["resume.py", output, "--case", source.folder, *shlex.split(resume.job)]
    for index, (name, (start, between, back, job)) in enumerate(DETOURS.items()):
        source = fresh.get(start) or case(f"megatron/{start}")
        stop, output = root / f"between-{index}", root / f"back-{index}"
        ckpttool.convert(source.checkpoint, root / f"hf-{index}", to="hf")
        ckpttool.convert(source.checkpoint, stop, to=between)
        ckpttool.convert(stop, output, to="megatron", config=root / f"hf-{index}", **back)
        commands["0.21"][name] = ["resume.py", output, "--case", source.folder, *shlex.split(job)]
    for index, (complaint, arguments) in enumerate(CONTROLS.items()):
        source, output = case("megatron/v021-qwen2-moe-fp16"), root / f"control-{index}"
        ckpttool.reshard(source.checkpoint, output)
        rewrite_common(output, **arguments)
        commands["0.21"][complaint] = ["resume.py", output, "--case", source.folder]
    return {name: result for version, own in commands.items() for name, result in run_batch(version, own, root).items()}


@pytest.mark.parametrize("name", [*RESUMES, *DETOURS])
def test_megatron_resumes(verdicts, name):
    code, output = verdicts[name]
    assert code == 0 and "tolerance inf" not in output, output


@pytest.mark.parametrize("complaint", CONTROLS)
def test_the_judge_notices(verdicts, complaint):
    code, output = verdicts[complaint]
    assert code == 1 and complaint in output, output


@pytest.mark.parametrize("name", [name for saves in FRESH.values() for name in saves])
def test_a_fresh_save_reads_to_its_truth(fresh, name, tmp_path):
    assert ckpttool.verify(fresh[name].checkpoint).findings == ()
    assert differing(exported(fresh[name].checkpoint, tmp_path), fresh[name].truth()) == []


@pytest.mark.parametrize(
    ("name", "back"),
    [
        (
            "interleaved",
            {"pp": 2, "pp_layout": [1, 2, 2, 0], "settings": FLAT | {"parameter_order": "transformer_engine"}},
        ),
        ("expert-tp", {"tp": 2, "ep": 2, "settings": FLAT | {"expert_tensor_parallel_size": 1}}),
        ("mtp", {"pp": 2, "settings": FLAT}),
        ("uneven", {"pp_layout": [2, 1], "settings": FLAT}),
    ],
)
def test_keys_shapes_and_chunks_are_megatrons_own(fresh, name, back, tmp_path):
    native = fresh[name].checkpoint
    version = {"checkpoint_version": ckpttool.inspect(native).version}
    ckpttool.reshard(native, tmp_path / "single", tp=1, pp=1, ep=1)
    ckpttool.reshard(tmp_path / "single", tmp_path / "back", **back | {"settings": back["settings"] | version})
    assert chunk_grid(tmp_path / "back") == chunk_grid(native)


@pytest.mark.parametrize(
    ("name", "options", "job"),
    [
        (
            "mamba-tp2",
            {"tp": 1, "pp": 2, "settings": FLAT},
            "--no-forward --preset dist gqa mamba -- --pipeline-model-parallel-size 2 --num-layers 2 "
            "--hybrid-layer-pattern M|-",
        ),
        (
            "gdn-head-dim-6",
            {"tp": 2, "dp": 1},
            "--preset dist gqa gdn -- --linear-key-head-dim 6 --tensor-model-parallel-size 2",
        ),
    ],
    ids=["Mamba", "delta net"],
)
def test_megatron_resumes_a_hybrid_model(name, options, job, tmp_path):
    source = writable_copy(frontier_case(name).folder, tmp_path / "case")
    ckpttool.reshard(source / "checkpoint", tmp_path / "out", **options)
    arguments = ["resume", source, "--from", tmp_path / "out", "--ranks", 2, "--shim", "hybrid", *job.split()]
    assert "PASS" in judge("megatron-0.21", "megatron/modern_job.py", *arguments)
