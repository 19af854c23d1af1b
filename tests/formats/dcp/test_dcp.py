import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.optim import lr_scheduler as lr

import ckpttool
from ckpttool.training.schedules import Schedule, peak_rate, scheduler_at
from tests import damage
from tests.corpus import case, config_file, differing, each, exported, healthy_cases, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
STORES = [found for found in healthy_cases("dcp") if "torch-save" not in found.name]


def chunk_table(root, with_files=True):
    """Each key's shape and chunks, and the rank that wrote each chunk of a sharded tensor; by torch's own reader."""
    table = {}
    for index in root.rglob(".metadata"):
        metadata = dcp.FileSystemReader(index.parent).read_metadata()
        ranks = {(at.fqn, at.offset): info.relative_path.split("_")[2] for at, info in metadata.storage_data.items()}
        for key, entry in metadata.state_dict_metadata.items():
            chunks = getattr(entry, "chunks", ())
            placed = {(c.offsets, c.sizes, with_files and len(c.sizes) and ranks[key, c.offsets]) for c in chunks}
            table[str(index.relative_to(root)), key] = (
                getattr(entry, "size", None),
                placed,
                metadata.planner_data[key],
            )
    return table


@pytest.mark.parametrize(
    ("name", "topology"),
    [
        ("fsdp2-dp2-tp2", {"dp": 2, "tp": 2}),
        ("fsdp2-dp3", {"dp": 3}),
        ("fsdp2-qwen3-moe-dp3", {"dp": 3}),
        ("hsdp-async-threads", {"dp": 4, "settings": {"replicate": 2}}),
        ("accelerate-dp2", {"dp": 2}),
        ("lightning-dp2", {"dp": 2}),
        ("torchtitan-0.2-pp2-dp2", {"dp": 2, "pp": 2}),
        ("torchtitan-0.4-dp2", {"dp": 2}),
    ],
)
def test_chunks_and_their_ranks_are_those_that_the_framework_saved(name, topology, tmp_path):
    source = case(f"dcp/{name}").checkpoint
    ckpttool.reshard(source, tmp_path / "between", dp=2 if "0.2" in name else 1)
    ckpttool.reshard(tmp_path / "between", tmp_path / "back", **topology)
    assert chunk_table(tmp_path / "back") == chunk_table(source)


@each(STORES)
def test_every_case_reshards_over_dp(case, tmp_path):
    ckpttool.reshard(case.checkpoint, tmp_path / "out", dp=5, allow_loss="data")
    assert ckpttool.verify(tmp_path / "out").findings == ()
    assert differing(exported(tmp_path / "out", tmp_path), exported(case.checkpoint, tmp_path)) == []
    assert ckpttool.diff(case.checkpoint, tmp_path / "out").equal


def test_wrappings_are_kept(tmp_path):
    report = ckpttool.reshard(case("dcp/accelerate-dp2").checkpoint, tmp_path / "out", dp=3)
    before, after = snapshot(case("dcp/accelerate-dp2").checkpoint), snapshot(tmp_path / "out")
    assert after["scheduler.bin"] == before["scheduler.bin"]
    assert [after[f"random_states_{r}.pkl"] for r in range(3)] == [before[f"random_states_{r}.pkl"] for r in (0, 1, 0)]
    assert report.resume["rng"].fate == "remapped"


def test_a_per_rank_dataloader_needs_consent(tmp_path):
    source = case("dcp/torchtitan-0.2-pp2-dp2").checkpoint
    with pytest.raises(ckpttool.UsageError, match=r"exclude_from_loading.*--allow-loss data"):
        ckpttool.reshard(source, tmp_path / "out", dp=3)
    report = ckpttool.reshard(source, tmp_path / "out", dp=3, allow_loss="data")
    assert (report.resume["data"].fate, report.launch["checkpoint.exclude_from_loading"]) == ("dropped", "dataloader")
    assert not any(key.startswith("dataloader") for _, key in chunk_table(tmp_path / "out"))
    assert ckpttool.reshard(source, tmp_path / "same", tp=2).resume["data"].fate == "kept"
    assert ckpttool.open(tmp_path / "same").state.per_rank == ckpttool.open(source).state.per_rank


def test_attention_whose_heads_do_not_divide_stays_replicated(tmp_path):
    source = case("dcp/fsdp2-dp2-tp2")
    report = ckpttool.reshard(source.checkpoint, tmp_path / "out", dp=1, tp=3, config=config_file(source, tmp_path))
    assert report.assumptions == ("2 KV heads do not divide by TP 3, so attention stays replicated",)
    counts = {
        key.split(".")[-2]: len(chunks)
        for (_, key), (_, chunks, _) in chunk_table(tmp_path / "out").items()
        if key.endswith("_proj.weight")
    }
    assert counts == {"q_proj": 1, "k_proj": 1, "v_proj": 1, "o_proj": 1, "gate_proj": 3, "up_proj": 3, "down_proj": 3}


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("oddities", {"tp": 2}, "need a known model family"),
        ("fsdp2-dp3", {"pp": 9}, "do not fill PP 9; use 1, 2, 3 or 4"),
        ("fsdp2-dp3", {"pp_layout": [1, 2]}, "2 stages with 2 layers"),
        ("fsdp2-dp3", {"dp": 4, "settings": {"replicate": 3}}, "use 1, 2 or 4"),
        ("fsdp2-dp3", {"zero_stage": 1}, "does not apply"),
    ],
)
def test_impossible_topologies_are_refused(name, options, cause, tmp_path):
    with pytest.raises(ckpttool.UsageError, match=cause):
        ckpttool.reshard(case(f"dcp/{name}").checkpoint, tmp_path / "out", **options)


def test_the_class_names_of_torch_2_1_are_kept(tmp_path):
    ckpttool.reshard(case("dcp/torch-2.1-sharded-tensor-dp2").checkpoint, tmp_path / "out", dp=3)
    index = (tmp_path / "out/.metadata").read_bytes()
    assert b"_shard.sharded_tensor.metadata\nTensorProperties" in index
    assert b"storage_meta" not in index


def test_an_index_without_paths_is_read_by_its_usual_prefixes(tmp_path):
    source = case("dcp/fsdp2-dp3")
    damage.edit_dcp_index(root := source.copy(tmp_path), lambda metadata: setattr(metadata, "planner_data", None))
    assert differing(exported(root, tmp_path), source.truth()) == []
    assert ckpttool.verify(root, resumable=True).findings == ()


@pytest.mark.parametrize("outside", ["../__0_0.distcp", "{}/__0_0.distcp"])
def test_an_index_cannot_lead_out_of_its_folder(outside, tmp_path):
    root = case("dcp/fsdp2-dp3").copy(tmp_path)
    (root / "__0_0.distcp").rename(tmp_path / "__0_0.distcp")

    def redirect(metadata):
        for info in metadata.storage_data.values():
            info.relative_path = info.relative_path.replace("__0_0.distcp", outside.format(tmp_path))

    damage.edit_dcp_index(root, redirect)
    assert "lies outside the checkpoint" in ckpttool.verify(root).findings[0].message


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("per-rank-metadata-dp2", "__1.metadata"),
        ("accelerate-dp2", "optimizer_0/.metadata"),
        ("accelerate-dp2", "random_states_1.pkl"),
        ("lightning-dp2", "meta.pt"),
        ("hf-writer-shards-dp2-tp2", "shard-00002-model-00002-of-00002.safetensors"),
        ("safetensors-format-dp2", "__0_0.distcp"),
    ],
)
def test_a_missing_file_is_named_in_every_dialect(name, file, tmp_path):
    root = case(f"dcp/{name}").copy(tmp_path)
    (root / file).unlink()
    assert str(root / file) in {finding.file for finding in ckpttool.verify(root).findings if finding.failed}


def test_a_flipped_bit_inside_zstd_is_found(tmp_path):
    root = case("dcp/zstd-dp2").copy(tmp_path)
    places = pickle.loads((root / ".metadata").read_bytes()).storage_data
    info = next(info for at, info in places.items() if at.fqn == "model.lm_head.weight")
    damage.flip(root / info.relative_path, info.offset + info.length // 2)
    (finding,) = ckpttool.verify(root).findings
    assert (finding.failed, finding.tensors) == (True, ("model/lm_head.weight",))


def test_wrapper_segments_are_seen_through_and_collisions_refused(tmp_path):
    weight, name = torch.randn(2, 2), "_orig_mod.block._checkpoint_wrapped_module.fc.weight"
    state = {"step": torch.tensor(1.0), "exp_avg": weight + 1, "exp_avg_sq": weight**2}
    optimizer = {
        "state": {"module.block.fc.weight": state},
        "param_groups": [{"lr": 0.1, "params": ["module.block.fc.weight"]}],
    }
    dcp.save({"app": {"model": {name: weight}, "optim": optimizer}}, checkpoint_id=tmp_path / "in")
    ckpttool.convert(tmp_path / "in", tmp_path / "out", "deepspeed", dtype="fp32")
    assert torch.equal(ckpttool.open(tmp_path / "out")["exp_avg/block.fc.weight"].torch(), weight + 1)
    dcp.save({"model": {name: weight, "block.fc.weight": weight + 1}}, checkpoint_id=tmp_path / "twice")
    with pytest.raises(ckpttool.UnsupportedError, match=r"both be named model/block\.fc\.weight"):
        ckpttool.convert(tmp_path / "twice", tmp_path / "no", "deepspeed")


def test_a_column_split_reads_its_source_once(tmp_path, bytes_read):
    weights = {f"model.layers.{i}.mlp.down_proj.weight": torch.randn(1000, 2400) for i in range(2)}
    dcp.save({"model": weights}, checkpoint_id=tmp_path / "in")
    ckpttool.reshard(tmp_path / "in", tmp_path / "out", dp=1, tp=4)
    assert bytes_read() < 1.1 * (tmp_path / "in/__0_0.distcp").stat().st_size
    assert torch.equal(ckpttool.open(tmp_path / "out")[f"model/{min(weights)}"].torch(), weights[min(weights)])


def trained(optimizer=torch.optim.AdamW, steps=2, schedule=None):
    """The state dict of a tiny job."""
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    optimizer = optimizer(model.parameters(), lr=0.1)
    scheduler = schedule(optimizer) if schedule else None
    for _ in range(steps):
        model(torch.randn(3, 4)).sum().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": steps} | (
        {"scheduler": scheduler.state_dict()} if scheduler else {}
    )


def saved(state, path):
    dcp.save(state, checkpoint_id=path)
    return path


@pytest.mark.parametrize(
    "nest",
    [
        lambda own, ema, optimizer: {"ema": ema, "net_g": own, "optimizer": optimizer},
        lambda own, ema, optimizer: {"ema": {"module": ema}, "model": own, "optimizer": optimizer},
        lambda own, ema, _: {"teacher": {"model": ema}, "student": {"model": own}},
        lambda own, ema, _: {"ema": {"model": ema}, **own},
    ],
)
def test_an_average_of_the_model_is_not_taken_for_it(nest, tmp_path):
    job = trained()
    source = saved(nest(job["model"], trained()["model"], job["optimizer"]), tmp_path / "source")
    report = ckpttool.convert(source, tmp_path / "out.pt", "torch", weights_only=True)
    assert torch.equal(torch.load(tmp_path / "out.pt")["model/0.weight"], job["model"]["0.weight"])
    assert any("are extras" in assumption for assumption in report.assumptions)


def test_a_loss_beside_the_model_is_not_taken_for_it(tmp_path):
    source = saved({"generator": trained()["model"], "loss": torch.tensor(0.5)}, tmp_path / "source")
    assert {"model/0.weight", "extra/loss"} <= exported(source, tmp_path).keys()


def test_a_parameter_order_does_not_rename_state_that_has_names(tmp_path):
    job, order = trained(), ["1.weight", "1.bias", "0.weight", "0.bias"]
    ckpttool.convert(saved(job, tmp_path / "source"), tmp_path / "out.pt", "torch", param_order=order)
    found = torch.load(tmp_path / "out.pt")["exp_avg/0.weight"]
    assert torch.equal(found, job["optimizer"]["state"]["0.weight"]["exp_avg"])


def test_module_order_is_printed_as_an_assumption(tmp_path):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4)).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "raw.pt")
    assert "module order" in ckpttool.convert(tmp_path / "raw.pt", tmp_path / "out.pt", "torch").assumptions[0]


def test_another_optimizer_is_not_written_as_adamw(tmp_path):
    job = trained(torch.optim.Adadelta)
    torch.save(job, tmp_path / "source.pt")
    with pytest.raises(ckpttool.UnsupportedError, match="keeps acc_delta, square_avg, and the job's keeps exp_avg"):
        ckpttool.convert(tmp_path / "source.pt", tmp_path / "out", "dcp")
    ckpttool.convert(tmp_path / "source.pt", tmp_path / "out", "dcp", like=saved(job, tmp_path / "like"))
    assert ckpttool.diff(tmp_path / "source.pt", tmp_path / "out").equal


@pytest.mark.parametrize("steps", [2, 3, 7])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.CosineAnnealingLR(o, 10)], [3]),
        lambda o: lr.CosineAnnealingWarmRestarts(o, 2, 2),
    ],
)
def test_the_scheduler_of_like_gives_no_counters(schedule, steps, tmp_path):
    job = trained(steps=steps, schedule=schedule)
    source, like = saved(job, tmp_path / "source"), trained(steps=1, schedule=schedule)
    ckpttool.convert(source, tmp_path / "out", "dcp", dtype="float32", like=saved(like, tmp_path / "like"))
    dcp.load(like, checkpoint_id=tmp_path / "out")

    def counters(state):
        own = [state.get(key) for key in ("last_epoch", "T_cur", "T_i", "base_lrs")]
        return own + [counters(inner) for inner in state.get("_schedulers", ())]

    assert counters(like["scheduler"]) == counters(job["scheduler"])


def test_a_frozen_copy_of_the_embedding_is_no_damaged_tie(tmp_path):
    model = torch.nn.ModuleDict({"embed_tokens": torch.nn.Embedding(500, 8), "lm_head": torch.nn.Linear(8, 500, False)})
    model.lm_head.weight.requires_grad_(False).copy_(model.embed_tokens.weight.detach())
    optimizer = torch.optim.Adam(model.embed_tokens.parameters())
    model.lm_head(model.embed_tokens(torch.tensor([100]))).sum().backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    source = saved({"model": weights, "optimizer": moments}, tmp_path / "source")
    ckpttool.convert(source, tmp_path / "out.pt", "torch")
    assert torch.equal(torch.load(tmp_path / "out.pt")["model/lm_head.weight"], model.lm_head.weight)
    assert [finding.code for finding in ckpttool.verify(source).findings] == ["format-remark"]


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("attn.causal_bias", None),
        ("embed_mask", None),
        ("fc.bias", "value-nonfinite"),
    ],
)
def test_infinity_in_a_mask_is_healthy(name, code, tmp_path):
    source = saved({"model": {name: torch.tensor([0.0, -torch.inf])}}, tmp_path / "source")
    assert [finding.code for finding in ckpttool.verify(source).findings] == ([code] if code else [])


def test_tensors_inside_an_object_are_exported_and_never_left_out_of_the_weights(tmp_path):
    torch.save({"model": {"a.weight": torch.ones(2), "b.weight": torch.eye(2).to_sparse()}}, tmp_path / "source.pt")
    ckpttool.convert(tmp_path / "source.pt", tmp_path / "out.pt", "torch")
    inside = [
        tensor.tolist() for key, tensor in torch.load(tmp_path / "out.pt").items() if "extra/model.b.weight" in key
    ]
    assert inside == [[[0, 1], [0, 1]], [1, 1]]
    with pytest.raises(ckpttool.UnsupportedError, match=r"would be missing.*model\.b\.weight"):
        ckpttool.convert(tmp_path / "source.pt", tmp_path / "weights.pt", "torch", weights_only=True)


def test_a_torch_file_equals_its_torch_export(tmp_path):
    torch.save(trained(), tmp_path / "source.pt")
    ckpttool.convert(tmp_path / "source.pt", tmp_path / "out.pt", "torch")
    assert ckpttool.diff(tmp_path / "source.pt", tmp_path / "out.pt").equal


def test_a_users_own_torch_file_keeps_its_scheduler(tmp_path):
    job = trained(steps=3, schedule=lambda optimizer: lr.ExponentialLR(optimizer, 0.5))
    torch.save(job, tmp_path / "job.pt")
    ckpttool.convert(tmp_path / "job.pt", tmp_path / "out", "dcp")
    assert ckpttool.open(tmp_path / "out").state.scheduler == job["scheduler"]


def test_a_scheduler_that_is_not_flattened_moves_as_torchs_does():
    def schedule(optimizer):
        return lr.SequentialLR(optimizer, [lr.LinearLR(optimizer), lr.CosineAnnealingLR(optimizer, 10)], [3])

    early, late = (trained(steps=steps, schedule=schedule)["scheduler"] for steps in (1, 5))
    moved = scheduler_at(early, Schedule(5), [peak_rate(late)], late["_last_lr"])
    assert (peak_rate(late), moved["last_epoch"], moved["_last_lr"]) == (0.1, 5, late["_last_lr"])
    assert [own["last_epoch"] for own in moved["_schedulers"]] == [own["last_epoch"] for own in late["_schedulers"]]
