"""Resharding Megatron, without Megatron. `tests/conformance` has the real resumes."""

import hashlib
import json
import random

import pytest

import ckpttool
from ckpttool import Fate, Part
from tests.corpus import differing, each, exported, healthy_cases
from tests.formats.megatron.files import chunk_grid, load, megatron_case, rewrite_common, rewrite_store, save, step_of

pytestmark = pytest.mark.slow

FLAT = {"optimizer_format": "dp_reshardable"}
_FORMATS = {"none": "non_distributed", "dp_reshardable": "dp_reshardable", "fully_reshardable": "fully_reshardable"}


def reshard(name, tmp_path, **options):
    return ckpttool.reshard(megatron_case(name).checkpoint, tmp_path / "out", **options)


def saved_arguments(run):
    return load(step_of(run) / "common.pt")["args"].fields


def holding_vocabulary(facts, tp):
    return {"make_vocab_size_divisible_by": facts["padded_vocab"] // tp}


def is_written(storage):
    return storage["format"] == "torch_dist" and storage["sharding"] in _FORMATS


@each([case for case in healthy_cases("megatron") if is_written(case.facts["storage"])])
def test_keys_shapes_and_chunks_are_megatrons_own(case, tmp_path):
    facts, storage = case.facts, case.facts["storage"]
    ckpttool.reshard(
        case.checkpoint, tmp_path / "single", tp=1, pp=1, dp=1, ep=1, settings=holding_vocabulary(facts, 1)
    )
    topology = {axis: facts["topology"][axis] for axis in ("tp", "pp", "dp", "ep", "vpp")}
    first = facts["topology"].get("first_stage")
    settings = holding_vocabulary(facts, topology["tp"]) | {
        "optimizer_format": _FORMATS[storage["sharding"]],
        "checkpoint_version": ckpttool.inspect(case.checkpoint).version,
        "parameter_order": "transformer_engine" if facts["model"]["te_order"] else "local",
    }
    layout = first and [first, facts["model"]["layers"] - first]
    ckpttool.reshard(tmp_path / "single", tmp_path / "back", **topology, pp_layout=layout or None, settings=settings)
    assert chunk_grid(tmp_path / "back") == chunk_grid(case.checkpoint)


@each(healthy_cases("megatron"))
def test_random_chains_of_topologies_change_nothing(case, tmp_path):
    facts, chance, source = case.facts, random.Random(case.name), case.checkpoint
    layers, experts = facts["model"]["layers"], facts["model"]["experts"]
    for hop in range(3):
        tp, pp, ep = (
            chance.choice([1, 2]),
            chance.choice([1, 2, 3]),
            chance.choice([n for n in (1, 2, 3, 4) if experts % n == 0 < experts] or [1]),
        )
        chunks = pp * chance.choice([1, 2]) if pp > 1 else 1
        stages = [chance.randrange(chunks) for _ in range(layers)]
        settings = holding_vocabulary(facts, tp) | {
            "optimizer_format": chance.choice(list(_FORMATS.values())),
            "parameter_order": chance.choice(["local", "transformer_engine"]),
            "ddp_bucket_size": chance.randrange(100, 3000),
        }
        topology = {"tp": tp, "pp": pp, "ep": ep, "dp": ep * chance.choice([1, 3])}
        layout = [stages.count(chunk) for chunk in range(chunks)]
        ckpttool.reshard(source, source := tmp_path / str(hop), **topology, pp_layout=layout, settings=settings)
    assert ckpttool.verify(source, resumable=True).findings == ()
    assert ckpttool.diff(case.checkpoint, source).equal
    assert differing(exported(source, tmp_path), case.truth()) == []
    before, after = (ckpttool.inspect(path, fingerprint=True).fingerprint for path in (case.checkpoint, source))
    assert before == after


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("v021-llama-tp2-pp2", {"tp": 3}, "4 KV heads do not divide by TP 3; use 1, 2 or 4"),
        ("v021-llama-tp2-pp2", {"pp": 3}, "4 layers do not divide by PP 3; use PP 1, 2 or 4, or .* --pp-layout 1,2,1"),
        ("v021-llama-tp2-pp2", {"pp_layout": [1, 2]}, "has 3 layers, and the model 4"),
        ("v021-llama-tp2-pp2", {"pp": 2, "pp_layout": [1, 2, 1]}, "lists 3 stages"),
        ("v021-llama-tp2-pp2", {"pp": 1, "vpp": 2}, "needs a pipeline"),
        ("v021-llama-tp2-pp2", {"ep": 2}, "has none"),
        ("v021-llama-tp2-pp2", {"zero_stage": 1}, "does not apply"),
        ("v021-moe-dp2-ep2", {"ep": 3}, "4 experts do not divide by EP 3; use 1, 2 or 4"),
        ("v021-moe-dp2-ep2", {"ep": 4}, "use --dp 4 or 8, or --ep 1 or 2"),
        (
            "v021-gpt2-tp2-nondistributed",
            {"tp": 1},
            "72 vocabulary rows, and 80 .* make_vocab_size_divisible_by=16 .* --allow-loss vocab",
        ),
    ],
)
def test_an_impossible_request_is_refused_before_anything_is_written(tmp_path, name, options, message):
    with pytest.raises(ckpttool.UsageError, match=message):
        reshard(name, tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("tp", "rows"), [(1, 72), (4, 96)])
def test_padding_rows_are_cut_or_filled_with_zeros(tmp_path, tp, rows):
    report = reshard("v021-gpt2-tp2-nondistributed", tmp_path, tp=tp, allow_loss="vocab")
    assert any("make_vocab_size_divisible_by=" in text for text in report.assumptions)
    assert saved_arguments(tmp_path / "out")["padded_vocab_size"] == rows
    found, truth = exported(tmp_path / "out", tmp_path), megatron_case("v021-gpt2-tp2-nondistributed").truth()
    for key in (key for key in truth if "word_embeddings" in key):
        length = len(truth[key][2]) // 80 * rows
        assert found[key][1:] == ([rows, 16], truth[key][2][:length].ljust(length, b"\0"))


def test_rows_are_kept_where_the_tokenizers_size_is_not_recorded(tmp_path):
    run = megatron_case("v016-tied-tp2-dp2").copy(tmp_path)
    rewrite_common(run, vocab_size=None)
    report = ckpttool.reshard(run, tmp_path / "out", tp=1)
    assert report.launch["make_vocab_size_divisible_by"] == 16 and "not recorded" in report.assumptions[0]
    assert ckpttool.diff(run, tmp_path / "out").equal


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"pp": 4, "vpp": 1}, {"pipeline_model_parallel_size": 4, "num_virtual_stages_per_pipeline_rank": None}),
        ({"pp_layout": [1, 3]}, {"decoder_first_pipeline_num_layers": 1}),
        ({"pp_layout": [2, 0, 1, 1]}, {"pipeline_model_parallel_layout": "Et*2||t|tL", "world_size": 2}),
        ({"dp": 2, "settings": {"micro_batch_size": 3}}, {"micro_batch_size": 3, "global_batch_size": 12}),
    ],
)
def test_launch_settings_are_printed_and_saved(tmp_path, options, expected):
    assert expected.items() <= reshard("v021-tied-pp2-vpp2", tmp_path, **options).launch.items()
    assert expected.items() <= saved_arguments(tmp_path / "out").items()


def test_the_micro_batch_shrinks_to_keep_the_global_batch(tmp_path):
    run = megatron_case("v016-tied-tp2-dp2").copy(tmp_path)
    rewrite_common(run, micro_batch_size=6)
    assert ckpttool.reshard(run, tmp_path / "out", dp=3, dry_run=True).launch["micro_batch_size"] == 4
    assert "does not divide by DP 5" in ckpttool.reshard(run, tmp_path / "out", dp=5, dry_run=True).assumptions[0]


@pytest.mark.parametrize(("options", "fate"), [({}, Fate.KEPT), ({"dp": 3}, Fate.REMAPPED), ({"tp": 1}, Fate.DROPPED)])
def test_rng_state_follows_only_its_own_shard(tmp_path, options, fate):
    assert reshard("v021-legacy-tp2-pp2", tmp_path, **options).resume[Part.RNG].fate is fate
    assert ckpttool.inspect(tmp_path / "out").resume[Part.RNG] is (fate is not Fate.DROPPED)
    assert saved_arguments(tmp_path / "out")["no_save_rng"] is (fate is Fate.DROPPED)


def test_dataloader_state_needs_consent_to_be_left_behind(tmp_path):
    run = megatron_case("v016-tied-tp2-dp2").copy(tmp_path)
    (step_of(run) / "mp_rank_00").mkdir()
    for rank in range(2):
        save(step_of(run) / f"mp_rank_00/train_dataloader_dprank00{rank}.pt", {"dataloader_state_dict": rank})
    ckpttool.reshard(run, tmp_path / "out", pp=2)
    assert load(step_of(tmp_path / "out") / "mp_rank_00_000/train_dataloader_dprank001.pt") == {
        "dataloader_state_dict": 1
    }
    with pytest.raises(ckpttool.UsageError, match="--allow-loss data"):
        ckpttool.reshard(run, tmp_path / "other", dp=4)


def test_the_tokenizer_is_carried_and_the_old_digests_are_not(tmp_path):
    step = step_of(megatron_case("v021-llama-tp2-pp2").copy(tmp_path))
    digests = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in step.iterdir()}
    (step / "integrity.json").write_text(json.dumps({"algorithm": "sha256", "files": digests}))
    (step / "tokenizer").mkdir()
    (step / "tokenizer/tokenizer.json").write_text("{}")
    assert ckpttool.verify(step).ok
    ckpttool.reshard(step, tmp_path / "out", pp=1)
    assert (tmp_path / "out/tokenizer/tokenizer.json").exists() and not (tmp_path / "out/integrity.json").exists()


def test_switching_to_transformer_engine_renames_the_norm_of_moe_layers_alone(tmp_path):
    reshard("v021-qwen3-moe-uneven-frozen", tmp_path, settings={"transformer_impl": "transformer_engine"})
    keys = chunk_grid(tmp_path / "out")
    assert {
        "decoder.layers.0.mlp.linear_fc1.layer_norm_weight",
        "decoder.layers.1.pre_mlp_layernorm.weight",
    } <= keys.keys()
    assert "decoder.layers.1.mlp.linear_fc1.layer_norm_weight" not in keys


def test_like_gives_the_format_order_and_buckets(tmp_path):
    like = megatron_case("v021-te-order-tp2-dp2-buckets").checkpoint
    ckpttool.reshard(like, tmp_path / "single", tp=1, settings={"overlap_grad_reduce": False})
    ckpttool.reshard(tmp_path / "single", tmp_path / "out", tp=2, like=like)
    assert chunk_grid(tmp_path / "out") == chunk_grid(like)


def test_an_unknown_layer_reshards_by_name_but_has_no_place_in_flat_buffers(tmp_path):
    run = megatron_case("v021-gpt2-tp2-nondistributed").copy(tmp_path)
    rewrite_store(
        run,
        lambda content: content.update(
            {key.replace("linear_proj", "mixer"): content.pop(key) for key in list(content)}
        ),
    )
    ckpttool.reshard(run, tmp_path / "out", pp=2)
    assert ckpttool.diff(run, tmp_path / "out").equal
    with pytest.raises(ckpttool.UnsupportedError, match="mixer"):
        ckpttool.reshard(run, tmp_path / "flat", settings=FLAT)
