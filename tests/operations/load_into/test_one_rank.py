"""What `load_into` makes of keys and values. The real `dcp.load` says what is right wherever it can load at all."""

import collections
import copy
import fractions
import io
import json
import random

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint._nested_dict import flatten_state_dict, unflatten_state_dict
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import ckpttool
from ckpttool.core.arrays.lazy import constant
from ckpttool.engine.collective.deal import even_readers
from tests import damage
from tests.corpus import case, config_file
from tests.formats.megatron.files import edit

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage")
ZERO = case("deepspeed/zero2_bf16_dp2")


def loaded_by_torch(folder):
    """The nested state dict that a DCP folder holds."""
    index = dcp.FileSystemReader(folder).read_metadata()
    entries = index.state_dict_metadata.items()
    flat = {k: torch.empty(e.size, dtype=e.properties.dtype) if hasattr(e, "size") else None for k, e in entries}
    dcp.load(flat, checkpoint_id=folder)
    return unflatten_state_dict(flat, index.planner_data)


def fresh(state):
    """The same job before it has loaded: other tensors, counters and rates."""
    flat, paths = flatten_state_dict(copy.deepcopy(state))
    for key, value in flat.items():
        if isinstance(value, torch.Tensor):
            flat[key] = torch.full(value.shape, 7).to(value.dtype)
        elif key.rpartition(".")[2] in ("step", "last_epoch", "lr", "eps"):
            flat[key] = type(value)(99)
    return unflatten_state_dict(flat, paths)


def comparable(state):
    def plain(value):
        if not isinstance(value, torch.Tensor):
            return type(value), repr(value)
        data = value.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format).reshape(-1)
        return value.dtype, value.shape, data.view(torch.uint8).numpy().tobytes() if value.numel() else b""

    return {key: plain(value) for key, value in flatten_state_dict(state)[0].items()}


def trained(seed, steps=2, wrap=lambda model: model, flat=False, groups=False):
    torch.manual_seed(seed)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2)))
    by_axes = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (2, 1)]
    optimizer = torch.optim.AdamW(by_axes if groups else model.parameters(), lr=0.01 * seed)
    for _ in range(steps):
        model(torch.randn(5, 3)).sum().backward()
        optimizer.step()
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=options), strict=True))


@pytest.fixture
def saved(tmp_path):
    def save(state):
        dcp.save(state, checkpoint_id=tmp_path / "saved")
        return tmp_path / "saved"

    return save


@pytest.mark.parametrize("name", ["fsdp2-dp2-tp2", "hsdp-async-threads", "zstd-dp2", "oddities"])
def test_its_own_checkpoint_loads_as_under_torch(name):
    expected = loaded_by_torch(folder := case(f"dcp/{name}").checkpoint)
    report = ckpttool.load_into(state := fresh(expected), folder)
    assert comparable(state) == comparable(expected)
    assert (report.missing, report.unexpected, report.assumptions) == ((), (), ())


@pytest.mark.parametrize(
    ("name", "to"),
    [
        ("deepspeed/zero3_bf16_dp3_tied_frozen", "dcp"),
        ("deepspeed/hf_trainer_zero3_dp2", "dcp"),
        ("deepspeed/universal_from_zero2", "dcp"),
        ("deepspeed/zero3_bf16_dp3", "torchtitan"),
        ("megatron/v021-llama-tp2-pp2", "dcp"),
        ("megatron/v021-legacy-tp2-pp2", "dcp"),
        ("megatron/v021-mixtral-legacy-ep2", "dcp"),
        ("nanotron/v12-tp2-dp2-zero1", "dcp"),
        ("fsdp_ranks/fsdp2-dp3", "dcp"),
        ("hf/qwen3-moe", "dcp"),
        ("dcp/accelerate-dp2", "dcp"),
        ("dcp/torchtitan-0.4-dp2", "dcp"),
    ],
)
def test_another_format_loads_as_its_conversion_does_under_torch(name, to, tmp_path):
    source = case(name)
    config = config_file(source, tmp_path) if "torchtitan" in name + to else None
    settings = {"trainer": False} if "trainer" in name else {}
    ckpttool.convert(source.checkpoint, tmp_path / "out", to, config=config, allow_loss="data", settings=settings)
    expected = loaded_by_torch(next((tmp_path / "out").rglob(".metadata")).parent)
    ckpttool.load_into(state := fresh(expected), source.checkpoint, config=config)
    assert comparable(state) == comparable(expected)


def weights_of(source, role, dtype=None):
    truth = load_file(source.folder / "truth.safetensors")
    expected = {key.partition("/")[2]: t for key, t in truth.items() if key.startswith(f"{role}/")}
    return {key: torch.zeros_like(tensor, dtype=dtype) for key, tensor in expected.items()}, expected


def test_masters_are_the_weights_and_round_to_a_narrower_job():
    for role in ("master", "model"):
        state, expected = weights_of(ZERO, role)
        report = ckpttool.load_into(whole := {"net": state, "step": 0}, ZERO.checkpoint)
        assert comparable(whole) == comparable({"net": expected, "step": 3})
        assert any("to the job's bfloat16" in note for note in report.assumptions) == (role == "model")
        assert "the job has no optimizer, so the source's is left out" in report.assumptions
    assert json.loads(json.dumps(report.to_json()))["source"]["format"] == "deepspeed"


def test_a_master_that_is_stale_under_a_valid_crc_is_found_on_request(tmp_path):
    damage.save_instead(damage.spots(folder := ZERO.copy(tmp_path), "master")[0], lambda value: value + 1)
    with pytest.raises(ckpttool.DamagedError, match="do not round to the weights"):
        ckpttool.load_into({"model": weights_of(ZERO, "master")[0]}, folder, compare_masters=True)


def test_a_seal_guards_what_has_no_crc(tmp_path):
    source = case("hf/llama-sharded")
    ckpttool.verify(folder := source.copy(tmp_path), seal=True)
    damage.flip((spot := damage.spots(folder, "model")[0]).path, spot.offset)
    with pytest.raises(ckpttool.DamagedError, match="does not match"):
        ckpttool.load_into({"model": weights_of(source, "model")[0]}, folder)


def test_fp8_is_multiplied_by_its_scales(tmp_path):
    codes = torch.randn(4, 6).to(torch.float8_e4m3fn)
    save_file({"up.weight": codes, "up.weight_scale": torch.tensor(0.5)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "own", "quantization_config": {"quant_method": "fp8"}}')
    ckpttool.load_into(state := {"up.weight": torch.zeros(4, 6)}, tmp_path)
    assert torch.equal(state["up.weight"], codes.float() / 2)
    with pytest.raises(ckpttool.UsageError, match="only into a job with no 8-bit weights"):
        ckpttool.load_into({"up.weight": codes, "up.weight_scale": torch.tensor(0.0)}, tmp_path)


@pytest.mark.parametrize("job", [{"flat": True}, {"groups": True}], ids=str)
@pytest.mark.parametrize("reverse", [False, True])
def test_a_job_may_nest_and_group_its_state_in_another_way(saved, job, reverse):
    ours, theirs = (job, {}) if reverse else ({}, job)
    folder, state = saved(trained(1, **ours) | {"step": 2}), trained(2, 1, **theirs)
    ckpttool.load_into(renamed := {"net": state["model"], "optim": state["optimizer"], "global_step": 0}, folder)
    assert comparable(state) == comparable(trained(1, **theirs))
    assert renamed["global_step"] == 2


def test_the_same_keys_with_other_groups_keep_the_jobs_members(saved):
    ckpttool.load_into(state := trained(2), saved(trained(1, groups=True)))
    assert comparable(state) == comparable(trained(1))


def test_stateful_objects_are_loaded_in_place(saved):
    def job(seed, steps):
        torch.manual_seed(seed)
        optimizer = torch.optim.AdamW((model := torch.nn.Linear(3, 2)).parameters())
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 30])
        for _ in range(steps):
            model(torch.randn(3)).sum().backward()
            optimizer.step(), scheduler.step()
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    source, state = job(1, 3), job(2, 1)
    weight = state["model"].weight
    ckpttool.load_into(state, saved(source))
    ours, theirs = (comparable({key: own.state_dict() for key, own in side.items()}) for side in (state, source))
    assert ours == theirs
    assert state["model"].weight is weight
    assert state["scheduler"].milestones == {2: 1, 30: 1}
    with pytest.raises(ckpttool.UsageError, match="get_state_dict"):
        ckpttool.load_into(state, ZERO.checkpoint)


def test_values_come_back_as_they_were(saved):
    values = {
        "python": random.Random(1).getstate(),
        "numpy": np.random.RandomState(1).get_state(),
        "pair": (torch.arange(3), np.float32(2), torch.Size([2]), torch.bfloat16, torch.device("cpu")),
        "odd": [b"\xff", bytearray(b"a"), {1}, 2j, None, collections.deque([1], 5)],
        "counts": (collections.Counter("aab"), collections.OrderedDict(a=1)),
    }
    folder = saved({"w": torch.ones(2), **values, "stream": io.BytesIO(b"abc")})
    ckpttool.load_into(state := {"w": torch.zeros(2), **dict.fromkeys(values), "stream": None}, folder)
    assert state["stream"].getvalue() == b"abc"
    assert comparable({key: state[key] for key in values}) == comparable(values)


@pytest.mark.parametrize("source", ["torch", "deepspeed", "megatron"])
def test_values_of_another_format_come_back_as_they_were_too(source, tmp_path):
    values = {
        "pair": (torch.arange(3.0), 3),
        "python": random.Random(1).getstate(),
        "loader": {"seen": {4}, "at": (1, 2)},
    }
    if source == "torch":
        torch.save({"model": {"w": torch.ones(2)}, **values}, path := tmp_path / "state.pt")
    else:
        name = {"deepspeed": "deepspeed/zero2_bf16_dp2", "megatron": "megatron/v016-tied-tp2-dp2"}[source]
        path = case(name).copy(tmp_path)
        file = next(path.glob("*/mp_rank_00_model_states.pt" if source == "deepspeed" else "*/common.pt"))
        edit(file, lambda saved: saved.update(values, pair=(constant(np.arange(3, dtype="f4")), 3)))
    ckpttool.convert(path, tmp_path / "weights", "dcp", weights_only=True, allow_loss="all")
    with ckpttool.open(tmp_path / "weights") as checkpoint:
        state = {"model": checkpoint.state_dict(), "pair": (), "python": (), "loader": {"seen": None, "at": None}}
    ckpttool.load_into(state, path)
    assert comparable({key: state[key] for key in values}) == comparable(values)


def test_tensors_of_an_inference_job_are_filled_too(saved):
    with torch.inference_mode():
        state = {"w": torch.zeros(3, dtype=torch.float64)}
    ckpttool.load_into(state, saved({"w": torch.arange(3.0)}))
    assert state["w"].tolist() == [0, 1, 2]


def test_no_class_of_a_checkpoint_is_made(saved):
    folder = saved({"w": torch.ones(2), "ratio": fractions.Fraction(1, 3)})
    with pytest.raises(ckpttool.UnsupportedError, match=r"ratio holds a pickled fractions\.Fraction"):
        ckpttool.load_into(state := {"w": torch.zeros(2), "ratio": None}, folder)
    assert not state["w"].any()


def test_missing_and_unexpected_keys_are_named_and_can_be_allowed(saved):
    folder, state = saved(trained(1) | {"note": "a"}), {"model": trained(2)["model"], "dataloader": {"at": 5}}
    state["model"]["2.bias"] = state["model"].pop("1.bias")
    before = comparable(state)
    with pytest.raises(ckpttool.UsageError, match=r"for model.2.bias, dataloader.at;.*\n.*no key for model.1.bias;"):
        ckpttool.load_into(state, folder)
    assert comparable(state) == before
    report = ckpttool.load_into(state, folder, allow_missing=["dataloader", "*.2.*"], allow_unexpected="model.1.bias")
    assert report.missing == ("model.2.bias", "dataloader.at")
    assert {"model.1.bias", "note", "optimizer.state.0.bias.exp_avg"} <= set(report.unexpected)
    assert torch.equal(state["model"]["0.bias"], trained(1)["model"]["0.bias"])


def test_an_optimizer_without_room_for_its_moments_is_refused(saved):
    """`dcp.load` leaves them out without a word."""
    state = trained(2)
    state["optimizer"]["state"] = {}
    with pytest.raises(ckpttool.UsageError, match=r"no key for optimizer\.state\.0\.weight"):
        ckpttool.load_into(state, saved(trained(1)))


def test_the_loaders_of_ranks_that_are_gone_are_not_lost_in_silence(saved):
    folder = saved({"w": torch.ones(2), "dataloader": {"dp_rank_0": 1, "dp_rank_1": 2}})
    with pytest.raises(ckpttool.UsageError, match=r"no key for dataloader\.dp_rank_1"):
        ckpttool.load_into({"w": torch.zeros(2), "dataloader": {"dp_rank_0": 0}}, folder)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda m: {"a.weight": torch.zeros(3, 2)}, r"model.a.weight is \[3, 2\] in the job, and \[2, 3\] in the"),
        (lambda m: {"a.weight": torch.zeros(2, 3).long()}, "int64 in the job, and float32 in the source"),
        (lambda m: {"b.weight": m["a.weight"]}, "ties model.b.weight to model.a.weight, and in the source they differ"),
    ],
)
def test_tensors_that_do_not_fit_are_named(saved, change, said):
    folder = saved({"model": {"a.weight": torch.randn(2, 3), "b.weight": torch.randn(2, 3)}})
    model = {"a.weight": torch.zeros(2, 3), "b.weight": torch.zeros(2, 3)}
    with pytest.raises(ckpttool.UsageError, match=said):
        ckpttool.load_into({"model": model | change(model)}, folder)


def test_another_model_in_another_format_is_named_in_the_words_of_this_call():
    state, _ = weights_of(ZERO, "master")
    state["own.weight"] = state.pop("lm_head.weight")
    with pytest.raises(ckpttool.UsageError, match=r"only the source has lm_head.weight, and only the job has own"):
        ckpttool.load_into({"model": state}, ZERO.checkpoint)


def test_readers_get_even_shares_and_their_favourites_where_they_can():
    choose = random.Random(21)
    for ranks in (1, 2, 7, 64):
        sizes = [choose.randint(1, 100) for _ in range(500)]
        readers = even_readers(sizes, [choose.randrange(ranks) ** 2 % ranks for _ in sizes], ranks)
        assert np.bincount(readers, sizes).max() < sum(sizes) / ranks + 100
    assert even_readers([5] * 4, [1, 0, 0, 1], 2) == [1, 0, 0, 1]


@pytest.mark.parametrize("blank", [None, io.BytesIO(), "<bytes_io>", 0], ids=["None", "stream", "text", "zero"])
@pytest.mark.parametrize("name", ["dcp/fsdp2-dp3", "dcp/torchtitan-0.4-dp2", "dcp/lightning-dp2"])
def test_a_state_dict_of_blanks_as_one_makes_it_from_the_index(blank, name):
    source = next(case(name).checkpoint.rglob(".metadata")).parent
    flat, paths = flatten_state_dict(expected := loaded_by_torch(source))
    flat = {key: torch.zeros_like(own) if isinstance(own, torch.Tensor) else blank for key, own in flat.items()}
    ckpttool.load_into(state := unflatten_state_dict(flat, paths), source)
    assert comparable(state) == comparable(expected)


def test_blank_groups_cannot_take_another_formats_optimizer(tmp_path):
    ckpttool.convert(ZERO.checkpoint, tmp_path / "dcp", "dcp")
    state = loaded_by_torch(tmp_path / "dcp")
    state["optimizer"]["param_groups"][0]["params"] = None
    with pytest.raises(ckpttool.UsageError, match=r"param_groups\.0\.params lists no parameters"):
        ckpttool.load_into(state, ZERO.checkpoint)


@pytest.mark.parametrize("blank", [None, io.BytesIO(), "<bytes_io>", 0], ids=["None", "stream", "text", "zero"])
@pytest.mark.parametrize("to", ["dcp", "torchtitan"])
def test_a_blank_never_passes_for_a_setting_that_the_source_lacks(blank, to, tmp_path):
    """A blank that is true would make `maximize` so."""
    config = config_file(source := case("deepspeed/zero3_bf16_dp3"), tmp_path)
    ckpttool.convert(source.checkpoint, tmp_path / "out", to, config=config, allow_loss="data")
    flat, paths = flatten_state_dict(loaded_by_torch(next((tmp_path / "out").rglob(".metadata")).parent))
    blanks = {key: blank for key, own in flat.items() if not (torch.is_tensor(own) or key.endswith(".params"))}
    state = unflatten_state_dict(fresh(flat) | blanks, paths)
    with pytest.raises(ckpttool.UsageError, match=r"the source has nothing for .*\.maximize"):
        ckpttool.load_into(state, source.checkpoint, config=config)
    missing = ckpttool.load_into(state, source.checkpoint, config=config, allow_missing="*").missing
    assert not {key.rpartition(".")[2] for key in missing} & {"lr", "initial_lr", "betas", "eps", "last_epoch", "step"}
    assert comparable(state) == comparable(flat | dict.fromkeys(missing, blank))


def test_nor_for_one_that_a_dcp_with_other_keys_lacks(saved):
    del (source := trained(1))["optimizer"]["param_groups"][0]["maximize"]
    (job := trained(2, flat=True))["optimizer"]["param_groups.0.weight.initial_lr"] = 0.1
    flat, paths = flatten_state_dict(job)
    state = unflatten_state_dict({k: own if torch.is_tensor(own) else "<bytes_io>" for k, own in flat.items()}, paths)
    report = ckpttool.load_into(state, saved(source), allow_missing="*")
    assert set(report.missing) == {key for key in flat if key.endswith((".maximize", ".initial_lr"))}
    assert state["optimizer"]["param_groups.0.weight.lr"] == 0.01


def test_a_flattened_optimizer_of_blanks_gets_the_sources_groups(tmp_path):
    ckpttool.convert(ZERO.checkpoint, tmp_path / "dcp", "dcp")
    state = loaded_by_torch(tmp_path / "dcp")
    groups = state["optimizer"]["param_groups"]
    assert [group["weight_decay"] for group in groups] == [0.1, 0]
    expected = {
        f"param_groups.{n}.{key}": g[key] for g in groups for n in g["params"] for key in ("lr", "weight_decay")
    }
    state["optimizer"] = flatten_state_dict({"state": state["optimizer"]["state"]})[0] | dict.fromkeys(expected)
    ckpttool.load_into(state, ZERO.checkpoint)
    assert {key: state["optimizer"][key] for key in expected} == expected


def on_meta(tied=False):
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3, device="meta") for _ in range(2)))
    model[1].weight = model[0 if tied else 1].weight
    return model


@pytest.mark.parametrize("tied", [False, True])
def test_a_meta_tensor_is_replaced(saved, tied):
    weights = {key: torch.randn(own.shape) for key, own in on_meta().state_dict().items()}
    folder = saved({"model": weights | ({"1.weight": weights["0.weight"]} if tied else {})})
    expected = {"model": {key: torch.empty_like(own) for key, own in weights.items()}}
    dcp.load(expected, checkpoint_id=folder)
    ckpttool.load_into(state := {"model": on_meta(tied).state_dict()}, folder)
    assert comparable(state) == comparable(expected)
    assert (state["model"]["0.weight"] is state["model"]["1.weight"]) is tied


def test_tied_meta_parameters_stay_one_parameter_when_assigned(saved):
    weights = {key: torch.full(own.shape, 2.0) for key, own in on_meta().state_dict().items()}
    (model := on_meta(tied=True))[0].bias.requires_grad_(False)
    ckpttool.load_into({"model": (state := model.state_dict(keep_vars=True))}, saved({"model": weights}))
    model.load_state_dict(state, assign=True)
    assert [own.requires_grad for own in model.parameters()] == [True, False, True]
    assert comparable(model.state_dict()) == comparable(weights)


def test_a_meta_tensor_stays_unless_it_was_filled(saved):
    folder = saved({"model": {"0.weight": torch.ones(3, 3)}})
    with pytest.raises(ckpttool.UsageError, match="has nothing for"):
        ckpttool.load_into(state := {"model": on_meta().state_dict()}, folder)
    assert all(own.is_meta for own in state["model"].values())
    ckpttool.load_into(state, folder, allow_missing="*")
    assert [key for key, own in state["model"].items() if not own.is_meta] == ["0.weight"]


def test_a_module_on_the_meta_device_is_refused(saved):
    folder = saved({"model": {key: torch.ones(own.shape) for key, own in on_meta().state_dict().items()}})
    with pytest.raises(ckpttool.UsageError, match="call to_empty first"):
        ckpttool.load_into({"model": on_meta()}, folder)
