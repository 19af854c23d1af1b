"""State by row or by column follows a weight where its rows or columns stay whole, and is refused elsewhere."""

import json

import pytest
import torch

import ckpttool
from ckpttool.engine.fetch import fetch
from tests.corpus import FIXTURES, case
from tests.damage import read

HIDDEN, LAYER = 16, "model.layers.0."
CONFIG = {"model_type": "llama", "hidden_size": HIDDEN, "intermediate_size": 24, "vocab_size": 20}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 4, "tie_word_embeddings": False}
ADAFACTOR = {"lr": 0.01, "beta2_decay": -0.8, "eps": (None, 1e-3), "d": 1.0, "weight_decay": 0.0}
NORMUON = {"lr": 0.01, "momentum": 0.9, "beta2": 0.95, "eps": 1e-8, "weight_decay": 0.0}


def llama(folder, group, slots, kv_heads=4):
    """Saves a run whose state `slots` makes from each weight."""
    rows = {"q": HIDDEN, "k": 4 * kv_heads, "v": 4 * kv_heads, "o": HIDDEN}
    shapes = {f"{LAYER}self_attn.{name}_proj.weight": (n, HIDDEN) for name, n in rows.items()}
    shapes |= {f"{LAYER}mlp.{name}_proj.weight": (24, HIDDEN) for name in ("gate", "up")}
    shapes |= {f"{LAYER}mlp.down_proj.weight": (HIDDEN, 24)}
    shapes |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (20, HIDDEN))
    norms = ("model.norm", f"{LAYER}input_layernorm", f"{LAYER}post_attention_layernorm")
    torch.manual_seed(0)
    model = {name: torch.rand(shape) for name, shape in (shapes | {f"{n}.weight": (HIDDEN,) for n in norms}).items()}
    state = {name: {"step": torch.tensor(3.0), **slots(weight)} for name, weight in model.items()}
    optimizer = {"state": state, "param_groups": [group | {"params": list(model)}]}
    torch.save({"model": model, "optimizer": optimizer, "step": 3}, folder / "run.pt")
    (folder / "config.json").write_text(json.dumps(CONFIG | {"num_key_value_heads": kv_heads}))
    return folder / "run.pt"


def of_adafactor(weight):
    """Each slot is a function of its own row or column, in any order, so the weight shows what it has to be."""
    if weight.ndim == 1:
        return {"variance": weight.clone()}
    return {"row_var": weight.amax(-1, keepdim=True), "col_var": weight.amax(-2, keepdim=True)}


def of_normuon(weight):
    axis = -2 if weight.ndim > 1 and weight.shape[-1] > weight.shape[-2] else -1
    return {
        "momentum_buffer": weight.clone(),
        "moment2_buffer": weight.amax(axis, keepdim=True) if weight.ndim > 1 else weight.clone(),
    }


def converted(source, to, **options):
    ckpttool.convert(
        source, out := source.with_name(f"{source.stem}-{to}"), to, config=source.with_name("config.json"), **options
    )
    return out


def assert_follows(path, slots):
    checkpoint = read(path)
    for name, weight in checkpoint.role("model").items():
        for role, expected in slots(torch.from_numpy(fetch(weight.array))).items():
            assert fetch(checkpoint.get(role, name).array).tolist() == expected.tolist(), (role, name)


def titan_job(folder, version, kv_heads=4):
    """Returns the save of a plain job whose model has torchtitan's tensors."""
    source = llama(
        folder, {"lr": 0.01, "betas": (0.9, 0.9), "eps": 1e-8}, lambda w: {"exp_avg": w, "exp_avg_sq": w}, kv_heads
    )
    ckpttool.convert(
        converted(source, "torchtitan", settings={"version": version}), folder / "like.pt", "torch", plain=True
    )
    torch.distributed.checkpoint.save({"model": torch.load(folder / "like.pt")}, checkpoint_id=folder / "like")
    return folder / "like"


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("group", "slots"), [(ADAFACTOR, of_adafactor), (NORMUON, of_normuon)])
def test_rows_follow_the_order_of_rope_and_come_back(group, slots, tmp_path):
    like = titan_job(tmp_path, "0.2")
    there = converted(source := llama(tmp_path, group, slots), "dcp", like=like, dp=3)
    query = "layers.0.attention.wq.weight"
    assert not torch.equal(
        torch.from_numpy(fetch(read(there).get("model", query).array)),
        torch.load(source)["model"][f"{LAYER}self_attn.q_proj.weight"],
    )
    assert_follows(there, slots)
    assert_follows(
        converted(
            there, "deepspeed" if group is ADAFACTOR else "trainer", **({"zero_stage": 0} if group is ADAFACTOR else {})
        ),
        slots,
    )


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_fusing_keeps_rows_whole_and_columns_not(tmp_path):
    like = titan_job(tmp_path, "0.4")
    fused = converted(llama(tmp_path, NORMUON, of_normuon), "dcp", like=like)
    assert any("wqkv" in name for name in read(fused).role("model"))
    assert_follows(fused, of_normuon)
    assert_follows(converted(fused, "trainer"), of_normuon)
    with pytest.raises(ckpttool.UnsupportedError, match=r"Adafactor keeps col_var for each column.*wqkv"):
        converted(llama(tmp_path, ADAFACTOR, of_adafactor), "dcp", like=like, force=True)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_normuon_is_refused_where_a_wide_matrix_becomes_part_of_a_tall_one(tmp_path):
    like = titan_job(tmp_path, "0.4", kv_heads=2)
    with pytest.raises(ckpttool.UnsupportedError, match=r"NorMuon keeps moment2_buffer for each row.*wqkv"):
        converted(llama(tmp_path, NORMUON, of_normuon, kv_heads=2), "dcp", like=like)


@pytest.mark.parametrize(
    ("name", "options", "said"),
    [
        ("adafactor-dcp", {"to": "deepspeed", "zero_stage": 2}, "torch's Adafactor keeps .* flat partitions"),
        ("adafactor-zero0", {"to": "deepspeed", "zero_stage": 1}, "torch's Adafactor keeps .* flat partitions"),
        ("hfadafactor-zero2", {"to": "dcp"}, "transformers' Adafactor ran on flat partitions"),
        ("hfadafactor-zero2", {"to": "deepspeed", "zero_stage": 0}, "transformers' Adafactor ran on flat partitions"),
        ("hfadafactor-dcp", {"to": "dcp", "dtype": "fp32", "settings": {"trainer": "true"}}, "not run under FSDP2"),
        ("normuon-dcp", {"to": "deepspeed"}, "AdamW beside NorMuon, which this target does not have"),
    ],
)
def test_a_job_without_whole_rows_is_refused_by_name(name, options, said, tmp_path):
    with pytest.raises(ckpttool.UnsupportedError, match=said):
        ckpttool.convert(case(f"optimizers/{name}").checkpoint, tmp_path / "out", **options)


@pytest.mark.parametrize("to", ["megatron", "nanotron", "torchtitan"])
def test_a_framework_without_adafactor_is_refused_by_name(to, tmp_path):
    with pytest.raises(ckpttool.UnsupportedError, match="torch's Adafactor, which this target does not have"):
        converted(llama(tmp_path, ADAFACTOR, of_adafactor), to)


def test_a_reshard_of_partitions_says_that_adafactors_steps_change(tmp_path):
    report = ckpttool.reshard(FIXTURES / "opaque/zero1-adafactor", tmp_path / "out", dp=3)
    assert any("the next steps differ" in text for text in report.assumptions)
    assert ckpttool.diff(FIXTURES / "opaque/zero1-adafactor", tmp_path / "out").equal


def test_a_negative_factor_fails(tmp_path):
    source = llama(tmp_path, ADAFACTOR, lambda weight: {key: -slot for key, slot in of_adafactor(weight).items()})
    assert "value-negative-moment" in {finding.code for finding in ckpttool.verify(source).findings}
