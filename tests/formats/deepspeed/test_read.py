"""What real jobs and other releases save differently from the cases, and state that has no names."""

import pytest

import ckpttool
from ckpttool.containers.torch.write import torch_file
from ckpttool.core.arrays.dtypes import FLOAT32
from ckpttool.core.arrays.lazy import zeros
from ckpttool.formats.deepspeed.layout.partitions import round_robin, undo_round_robin
from tests.containers.torch.test_torch_files import write
from tests.corpus import case, differing, exported
from tests.damage import read
from tests.formats.deepspeed.files import config_as_path, edit, load, one, saved

K_PROJ, V_PROJ = (f"model.layers.0.self_attn.{part}_proj.weight" for part in "kv")


def assert_reads_as(root, source, tmp_path):
    assert ckpttool.verify(root).findings == ()
    assert differing(exported(root, tmp_path), source.truth()) == []


def test_the_training_state():
    state = read(saved("zero1_fp16_dp4").checkpoint).state
    assert (state.step, state.consumed_samples, state.loss_scale) == (3, 36, 512.0)
    assert state.scheduler == {"last_batch_iteration": 2}
    assert state.other == saved("zero1_fp16_dp4").facts["client_state"]
    decays = {name: parameter.settings["weight_decay"] for name, parameter in state.parameters.items()}
    assert (decays["lm_head.weight"], decays["model.norm.weight"], len(decays)) == (0.1, 0.0, 21)
    assert {parameter.step for parameter in state.parameters.values()} == {3}


def test_autotp_counts_each_sample_once():
    source = saved("autotp_tp2_dp2_zero2")
    assert (source.facts["counters"]["global_samples"], read(source.checkpoint).state.consumed_samples) == (72, 36)


def test_kinds_of_weights():
    weights = read(saved("zero3_bf16_dp3_tied_frozen").checkpoint).role("model")
    assert weights["lm_head.weight"].alias_of == "model.embed_tokens.weight"
    assert weights["model.token_counts"].kind == "buffer"
    assert weights["model.layers.0.mlp.up_proj.weight"].kind == "frozen"
    assert (weights["model.norm.weight"].kind, weights["model.norm.weight"].derived) == ("trained", True)


def test_frozen_weights_that_were_left_out_are_no_fault(tmp_path):
    source = case("peft/lora-zero3-trainer-dp2")
    assert ckpttool.verify(source.checkpoint, resumable=True).findings == ()
    factors = {key: tensor for key, tensor in source.truth().items() if ".lora_" in key}
    assert differing(exported(source.checkpoint, tmp_path), factors) == []
    assert all(len(weight.replicas) == 1 for weight in read(source.checkpoint).role("model").values())


def test_stand_ins_for_frozen_weights_that_were_left_out(tmp_path):
    root = saved("zero3_bf16_dp3_tied_frozen").copy(tmp_path)
    edit(root, "*model_states.pt", lambda file: file.update(frozen_param_shapes=None, frozen_param_fragments=None))
    report = ckpttool.verify(root)
    assert report.findings == ()
    assert "exclude_frozen_parameters" in read(root).assumptions[0]


@pytest.mark.parametrize("ranks", range(1, 8))
def test_round_robin_has_an_inverse(ranks):
    names = list("abcde")
    assert undo_round_robin(round_robin(names, ranks), ranks) == names
    assert round_robin(names, 2) == list("acebd")


@pytest.mark.parametrize(
    "name", ["zero2_bf16_dp2", "zero2_bf16_dp2_roundrobin", "zero2_bf16_dp3_roundrobin_aligned", "zero3_bf16_dp3"]
)
def test_a_config_that_is_only_a_path(name, tmp_path):
    root = saved(name).copy(tmp_path)
    config_as_path(root)
    assert_reads_as(root, saved(name), tmp_path)
    layout = read(root).native.layout
    assert (layout.round_robin, layout.aligned) == ("roundrobin" in name, "aligned" in name)


def test_client_state_may_differ_between_ranks(tmp_path):
    root = saved("zero3_bf16_dp3").copy(tmp_path)
    losses = iter(([1.5], [2.5], [1.5]))
    edit(root, "*model_states.pt", lambda file: file.update(losses=next(losses)))
    assert_reads_as(root, saved("zero3_bf16_dp3"), tmp_path)
    state = read(root).state
    assert (state.other["losses"], state.per_rank) == ([1.5], {"mp 0, dp 1": {"losses": [2.5]}})


def test_client_tensors_are_extras_and_generators_are_rng(tmp_path):
    root = saved("zero2_bf16_dp2").copy(tmp_path)
    client = {"ema": {"decay": zeros(FLOAT32, (3,))}, "torch_rng_state": zeros(FLOAT32, (2,))}
    edit(root, "mp_rank*", lambda file: file.update(client))
    checkpoint = read(root)
    assert (list(checkpoint.role("extra")), list(checkpoint.state.rng)) == (["ema.decay"], ["torch_rng_state"])


def test_free_text_tags_and_old_file_names(tmp_path):
    root = saved("zero1_fp16_dp4").copy(tmp_path)
    (root / "global_step3").rename(root / "best so far")
    (root / "latest").write_text("best so far")
    for path in list(root.rglob("*optim_states.pt")):
        path.rename(path.with_name(path.name.replace("_optim", "optim")))
    assert_reads_as(root, saved("zero1_fp16_dp4"), tmp_path)


def test_an_early_release_keeps_the_names_in_the_optimizer_file(tmp_path):
    root, shapes = saved("v0.14.4_zero2_bf16_dp3").copy(tmp_path), []
    newer = ("shared_params", "frozen_param_shapes", "frozen_param_fragments")
    edit(root, "mp_rank*", lambda file: shapes.extend(file.pop("param_shapes")) or [file.pop(key) for key in newer])
    edit(root, "*optim_states.pt", lambda file: file.update(param_shapes=shapes))
    assert_reads_as(root, saved("v0.14.4_zero2_bf16_dp3"), tmp_path)


def test_an_old_pipeline_records_no_dimensions(tmp_path):
    root = saved("pipe_pp2_dp2_bf16").copy(tmp_path)
    edit(root, "mp_rank*", lambda file: file.pop("checkpoint_parallel_dimensions"))
    assert_reads_as(root, saved("pipe_pp2_dp2_bf16"), tmp_path)
    assert str(read(root).topology) == "ZeRO-1, PP 2 x DP 2"


@pytest.mark.parametrize(
    "forget",
    [
        lambda file: file["universal_checkpoint_info"].pop("affine_map"),
        lambda file: file.pop("universal_checkpoint_info"),
    ],
    ids=["patterns alone", "no record"],
)
def test_older_autotp_records(forget, tmp_path):
    root = saved("autotp_tp2_dp2_zero2").copy(tmp_path)
    edit(root, "mp_rank*", forget)
    assert_reads_as(root, saved("autotp_tp2_dp2_zero2"), tmp_path)


def test_shards_that_nothing_explains_stay_apart_and_still_change_dp(tmp_path):
    root = saved("autotp_tp2_dp2_zero2").copy(tmp_path)
    edit(root, "mp_rank*", lambda file: file.update(universal_checkpoint_info={"parameter_with_sub_params": ["qkv"]}))
    assert ckpttool.verify(root).findings == ()
    weights = read(root).role("model")
    assert [weights[f"tp_rank_0{rank}.lm_head.weight"].shape for rank in (0, 1)] == [(19, 16), (18, 16)]
    with pytest.raises(ckpttool.UnsupportedError, match="TP cannot change"):
        ckpttool.reshard(root, tmp_path / "tp1", tp=1)
    ckpttool.reshard(root, tmp_path / "dp3", dp=3)
    assert ckpttool.diff(root, tmp_path / "dp3").equal


def test_a_fused_parameter_is_joined_block_by_block(tmp_path):
    root, name = saved("autotp_tp2_dp2_zero2").copy(tmp_path), "model.layers.0.mlp.gate_proj.weight"

    def as_two_blocks(file):
        maps = file["universal_checkpoint_info"]["affine_map"]["params"]
        for rank, shard in maps["^" + name.replace(".", r"\.") + "$"]["ranks"].items():
            rows = ((7 * rank, 0), (14 + 7 * rank, 7))
            shard["pieces"] = [
                {"shape": [7, 16], "source": [16 * a, [16, 1]], "dest": [16 * b, [16, 1]]} for a, b in rows
            ]

    edit(root, "mp_rank*", as_two_blocks)
    data = saved("autotp_tp2_dp2_zero2").truth()[f"exp_avg/{name}"][2]
    blocks = [data[start : start + 7 * 16 * 4] for start in range(0, len(data), 7 * 16 * 4)]
    assert exported(root, tmp_path)[f"exp_avg/{name}"][2] == b"".join(blocks[index] for index in (0, 2, 1, 3))


@pytest.mark.parametrize("name", ["zero0_bf16_tied_frozen", "zero0_bf16_fusedadam"])
def test_masters_tell_which_parameter_is_frozen(name):
    checkpoint = read(saved(name).checkpoint)
    assert (checkpoint.get("model", K_PROJ).kind, checkpoint.get("model", V_PROJ).kind) == ("frozen", "trained")
    assert not checkpoint.unresolved


def test_without_masters_an_ambiguous_order_needs_the_option(tmp_path):
    source = saved("zero0_bf16_tied_frozen")
    root = source.copy(tmp_path)
    edit(root, "mp_rank*", lambda file: file.update(optimizer=file["optimizer"]["optimizer_state_dict"]))
    assert ckpttool.verify(root).ok
    with pytest.raises(ckpttool.UnsupportedError, match=f"{K_PROJ}.*--param-order|{V_PROJ}.*--param-order"):
        ckpttool.reshard(root, tmp_path / "out", dp=3)
    unnamed = sorted(tensor for key, tensor in exported(root, tmp_path).items() if "exp_avg" in key)
    assert unnamed == sorted(tensor for key, tensor in source.truth().items() if "exp_avg" in key)
    weights = exported(root, tmp_path, weights_only=True)
    assert weights == {key: tensor for key, tensor in source.truth().items() if key.startswith("model/")}
    order = list(read(source.checkpoint).state.parameters)
    moments = {key: tensor for key, tensor in source.truth().items() if not key.startswith("master/")}
    assert differing(exported(root, tmp_path, param_order=order), moments) == []
    with pytest.raises(ckpttool.UsageError, match="do not fit"):
        ckpttool.verify(root, param_order=order[::-1])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"ds_autoep_layers": [{"expert_key_prefix": "experts"}]}, "AutoEP"),
        ({"ds_config": {"zero_optimization": {"mics_shard_size": 1}}}, "MiCS"),
        ({"mp_world_size": 2}, "sequence parallelism"),
    ],
)
def test_other_layouts_are_refused_by_name(change, named, tmp_path):
    root = saved("zero3_bf16_dp3").copy(tmp_path)
    edit(root, "*model_states.pt", lambda file: file.update(change))
    with pytest.raises(ckpttool.UnsupportedError, match=named):
        ckpttool.verify(root)


def test_an_old_moe_file_has_its_names_and_settings_elsewhere():
    checkpoint = read(saved("v0.14.4_moe_ep2_dp4_roundrobin").checkpoint)
    assert (checkpoint.version, checkpoint.native.layout.round_robin, checkpoint.assumptions) == ("0.14.4", True, ())


def test_without_any_names_the_masters_give_them(tmp_path):
    root = saved("moe_ep2_dp4_zero2").copy(tmp_path)
    edit(root, "mp_rank*", lambda file: file.pop("param_shapes"))
    edit(root, "*optim_states.pt", lambda file: file["optimizer_state_dict"].pop("param_slice_mappings"))
    assert_reads_as(root, saved("moe_ep2_dp4_zero2"), tmp_path)
    assert ckpttool.verify(root, quick=True).findings == ()


def test_a_save_before_the_first_step(tmp_path):
    root = saved("zero2_bf16_dp2").copy(tmp_path)
    edit(root, "*optim_states.pt", lambda file: file["optimizer_state_dict"]["base_optimizer_state"]["state"].clear())
    edit(root, "mp_rank*", lambda file: file.update(global_steps=0))
    ckpttool.reshard(root, tmp_path / "out", dp=3, zero_stage=3)
    assert ckpttool.verify(tmp_path / "out", resumable=True).findings == ()
    expected = {key: tensor for key, tensor in saved("zero2_bf16_dp2").truth().items() if "exp_avg" not in key}
    assert differing(exported(tmp_path / "out", tmp_path), expected) == []


def test_neighbouring_ranks_may_share_their_experts(tmp_path):
    root = saved("moe_ep2_dp4_zero2").copy(tmp_path)
    second, third = (load(one(root, f"*pp_rank_{rank}_*"))["optimizer_state_dict"] for rank in (1, 2))
    for rank, other in ((1, third), (2, second)):
        content = load(one(root, f"*pp_rank_{rank}_*"))
        own = content["optimizer_state_dict"]
        own["single_partition_of_fp32_groups"][2] = other["single_partition_of_fp32_groups"][2]
        own["base_optimizer_state"]["state"][2] = other["base_optimizer_state"]["state"][2]
        write(tmp_path / f"rank{rank}", torch_file("", content))
    for rank in (1, 2):
        (tmp_path / f"rank{rank}").replace(one(root, f"*pp_rank_{rank}_*"))
    assert not ckpttool.verify(root).ok
    edit(root, "mp_rank*", lambda file: file["ds_config"].update(use_data_before_expert_parallelism=True))
    assert_reads_as(root, saved("moe_ep2_dp4_zero2"), tmp_path)
