"""Sources that are not just what the job would save: another model, state of single ranks, doubtful masters."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import ckpttool
from ckpttool.containers.seal import SEAL
from ckpttool.engine.collective import fill
from ckpttool.engine.gather import Gatherer
from tests import damage
from tests.corpus import DAMAGED, FIXTURES, Case, case, config_file, raw_tensors
from tests.formats.megatron.files import frontier_case
from tests.operations.load_into.test_one_rank import comparable, fresh, loaded_by_torch, weights_of
from tests.small_runs import SmallRun

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage")
ZERO = case("deepspeed/zero3_bf16_dp3")


def converted(source, scratch, **options):
    ckpttool.convert(source, scratch / "out", "dcp", **options)
    return loaded_by_torch(next((scratch / "out").rglob(".metadata")).parent)


def with_client_state(scratch, of_rank):
    """Under ZeRO-3 each rank writes a model file, with its own `client_state` at the top."""
    folder = ZERO.copy(scratch)
    for rank, file in enumerate(sorted(folder.glob("*/*_model_states.pt"))):
        torch.save(torch.load(file, weights_only=False) | of_rank(rank), file)
    return folder


BY_RANK = {
    "number": lambda rank: rank // 2,
    "nested": lambda rank: (1, {"at": [rank]}),
    "tensor": lambda rank: torch.full((4,), rank),
    "slice": lambda rank: torch.arange(12)[4 * rank :][:4],
    "stride": lambda rank: torch.arange(12)[:: rank + 1][:4],
    "array": lambda rank: torch.full((4,), rank).numpy(),
}


@pytest.mark.parametrize("key", ["seen", "rng_state"])
@pytest.mark.parametrize("kind", BY_RANK)
def test_client_state_that_differs_by_rank_is_missing_and_the_rest_follows(tmp_path, kind, key):
    folder = with_client_state(tmp_path, lambda rank: {key: BY_RANK[kind](rank), "best": torch.arange(5.0)[2:]})
    state = {"model": weights_of(ZERO, "master")[0], key: BY_RANK[kind](2), "best": torch.zeros(3)}
    with pytest.raises(ckpttool.UsageError, match=f"the source has nothing for {key};"):
        ckpttool.load_into(state, folder)
    assert ckpttool.load_into(state, folder, allow_missing=key).missing == (key,)
    assert comparable({key: state[key]}) == comparable({key: BY_RANK[kind](2)})
    assert state["best"].tolist() == [2, 3, 4]


def test_masters_that_a_framework_misplaced_are_refused_and_can_be_given_up(tmp_path):
    source = case(DAMAGED)
    expected = converted(source.checkpoint, tmp_path, weights_only=True, allow_loss="all")
    with pytest.raises(ckpttool.DamagedError, match="do not round to the weights"):
        ckpttool.load_into(fresh(expected), source.checkpoint)
    ckpttool.load_into(state := fresh(expected), source.checkpoint, allow_loss="optimizer")
    assert comparable(state) == comparable(expected)


def test_swapped_rank_files_show_in_a_sample_of_the_masters(tmp_path):
    source = case("deepspeed/zero1_fp16_dp4")  # ZeRO-3 stores no weights to compare with
    damage.swap(*sorted((folder := source.copy(tmp_path)).glob("*/*_optim_states.pt"))[:2])
    with pytest.raises(ckpttool.DamagedError, match="do not round to the weights"):
        ckpttool.load_into({"model": weights_of(source, "master")[0]}, folder)


def with_trainers_copy(scratch, ranks):
    """Returns a ZeRO-3 save with the `model.safetensors` that a Trainer adds, and its masters."""
    source = case("deepspeed/hf_trainer_zero3_dp2")
    ckpttool.reshard(source.checkpoint, folder := scratch / "run", dp=ranks, allow_loss="all")
    for seal in folder.rglob(SEAL):
        seal.unlink()
    assert (folder / "model.safetensors").exists()
    return folder, weights_of(source, "master")


@pytest.mark.parametrize("swapped", [(0, 7), (1, 2), (5, 6)])
def test_a_trainers_copy_of_the_weights_shows_any_swapped_rank_files(swapped, tmp_path):
    folder, (state, _) = with_trainers_copy(tmp_path, 8)
    files = sorted(folder.glob("*/*_optim_states.pt"))
    damage.swap(*(files[rank] for rank in swapped))
    with pytest.raises(ckpttool.DamagedError, match="its copy differs"):
        ckpttool.load_into({"model": state}, folder)


def test_a_trainers_copy_is_read_whole_only_on_request(tmp_path):
    folder, (state, expected) = with_trainers_copy(tmp_path, 2)
    spot = damage.spots(folder, "model", "layers.1.mlp.up_proj", replica=True)[0]
    damage.flip(spot.path, spot.offset + 2 * 50)
    ckpttool.load_into({"model": state}, folder)
    assert comparable(state) == comparable(expected)
    with pytest.raises(ckpttool.DamagedError, match="its copy differs"):
        ckpttool.load_into({"model": state}, folder, compare_masters=True)


def test_the_weights_follow_without_an_optimizer_that_cannot(tmp_path):
    source = frontier_case("lion-dp2").checkpoint
    expected = converted(source, tmp_path, weights_only=True, allow_loss="all")
    ckpttool.load_into(state := fresh(expected), source)
    assert comparable(state) == comparable(expected)


def under_peft(name):
    return "base_model.model." + name.replace("q_proj.", "q_proj.base_layer.")


@pytest.mark.parametrize(
    "name",
    [
        "hf/llama-sharded",
        "hf/qwen2-tied-bf16",
        "deepspeed/zero3_bf16_dp3",
        "megatron/v021-llama-tp2-pp2",
        "dcp/fsdp2-dp3",
    ],
)
def test_a_job_with_adapters_starts_from_any_base(name, tmp_path):
    base = converted(source := case(name).checkpoint, tmp_path, allow_loss="all")["model"]
    adapter = {"base_model.model.model.layers.0.self_attn.q_proj.lora_A.default.weight": torch.full((2, 16), 7.0)}
    expected = {"model": {under_peft(key): tensor for key, tensor in base.items()} | adapter}
    with pytest.raises(ckpttool.UsageError):
        ckpttool.load_into(fresh(expected), source)
    report = ckpttool.load_into(state := fresh(expected), source, allow_missing="*.lora_*")
    assert comparable(state) == comparable(expected)
    assert report.missing == tuple(f"model.{key}" for key in adapter)


def with_copies(name, adapters):
    """Returns peft's names for a weight of a job that has the head in `modules_to_save`."""
    copies = ["original_module", *(f"modules_to_save.{adapter}" for adapter in adapters)]
    return [under_peft(own) for own in ([f"lm_head.{c}.weight" for c in copies] if "lm_head" in name else [name])]


@pytest.mark.parametrize("adapters", [["default"], ["first", "second"]])
@pytest.mark.parametrize("name", ["hf/llama-sharded", "deepspeed/zero2_bf16_dp2", "dcp/fsdp2-dp3"])
def test_a_base_fills_every_copy_of_a_module_that_the_job_trains_whole(name, adapters, tmp_path):
    base = converted(source := case(name).checkpoint, tmp_path, allow_loss="all")["model"]
    expected = {"model": {own: tensor for key, tensor in base.items() for own in with_copies(key, adapters)}}
    ckpttool.load_into(state := fresh(expected), source)
    assert comparable(state) == comparable(expected)


def test_an_adapters_copy_leaves_the_original_module_alone(tmp_path):
    factors = {under_peft(f"up.lora_{letter}.weight"): torch.ones(2, 2) for letter in "AB"}
    torch.save(factors | {under_peft("lm_head.weight"): torch.ones(3, 2)}, tmp_path / "adapter.pt")
    original, copy = with_copies("lm_head.weight", ["default"])
    state = fresh(factors | {original: torch.ones(3, 2), copy: torch.ones(3, 2)})
    assert ckpttool.load_into(state, tmp_path / "adapter.pt", allow_missing="*").missing == (original,)
    assert (state[original][0, 0], state[copy][0, 0]) == (7, 1)


def test_a_job_may_have_another_head():
    state, expected = weights_of(source := case("hf/llama-sharded"), "model")
    state["score.weight"] = expected["score.weight"] = torch.ones(2, 16)
    del state["lm_head.weight"], expected["lm_head.weight"]
    with pytest.raises(ckpttool.UsageError, match=r"no key for lm_head\.weight;"):
        ckpttool.load_into(state, source.checkpoint, allow_missing="score")
    ckpttool.load_into(state, source.checkpoint, allow_missing="score", allow_unexpected="lm_head")
    assert comparable(state) == comparable(expected)


def test_an_optimizer_that_stays_behind_with_the_old_head_is_named(tmp_path):
    state = fresh(converted(ZERO.checkpoint, tmp_path, allow_loss="all"))
    state["model"]["score.weight"] = state["model"].pop("lm_head.weight")
    with pytest.raises(ckpttool.UsageError, match="no key for optimizer;"):
        ckpttool.load_into(state, ZERO.checkpoint, allow_missing="*", allow_unexpected="lm_head")


@pytest.mark.parametrize("with_base", [False, True])
def test_an_adapters_file_fills_a_peft_job(with_base):
    state, expected = weights_of(source := case("peft/lora-adapter"), "model")
    base = [key for key in state if ".lora_" not in key]
    for key in base:
        expected[key] = state[key].clone()
    state, expected = ({k: t for k, t in own.items() if with_base or k not in base} for own in (state, expected))
    ckpttool.load_into(state, source.checkpoint, allow_missing=base if with_base else ())
    assert comparable(state) == comparable(expected)


def test_adapters_resume_with_their_optimizer_beside_a_frozen_base(tmp_path):
    source = case("peft/lora-zero3-trainer-dp2")
    expected = converted(source.checkpoint, tmp_path, allow_loss="all", settings={"trainer": False})
    truth = load_file(source.folder / "truth.safetensors")
    base = {key[6:]: torch.full(t.shape, 7.0) for key, t in truth.items() if key[:6] == "model/" and "lora_" not in key}
    expected["model"] |= base
    report = ckpttool.load_into(state := fresh(expected), source.checkpoint, allow_missing=[f"model.{k}" for k in base])
    assert comparable(state) == comparable(expected)
    assert len(report.missing) == len(base) > 0


def test_damage_inside_an_archive_is_found(tmp_path):
    source = Case(FIXTURES / "further/nemo/one-file")
    state = fresh(converted(source.checkpoint, tmp_path, allow_loss="all"))
    archive = (folder := source.copy(tmp_path)) / "model.nemo"
    largest = max(raw_tensors(source.folder / "truth.safetensors").values(), key=lambda tensor: len(tensor[2]))
    damage.flip(archive, archive.read_bytes().index(largest[2]))
    with pytest.raises(ckpttool.DamagedError, match="CRC-32"):
        ckpttool.load_into(state, folder)


def test_masters_in_two_halves_are_joined_and_checked(tmp_path):
    source = case("megatron/v021-llama-tp2-pp2").checkpoint
    expected = converted(source, tmp_path, allow_loss="all")
    ckpttool.reshard(source, run := tmp_path / "run", settings={"use_precision_aware_optimizer": True})
    next(run.rglob(SEAL)).unlink()
    ckpttool.load_into(state := fresh(expected), run)
    assert comparable(state) == comparable(expected)
    damage.flip((spot := damage.spots(run, "model", "linear_fc2")[0]).path, spot.offset)
    with pytest.raises(ckpttool.DamagedError, match="CRC-32"):
        ckpttool.load_into(state, run)


@pytest.mark.parametrize("name", ["dcp/fsdp2-dp2-tp2", "deepspeed/zero2_bf16_dp2", "megatron/v021-llama-tp2-pp2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_host_only_reads_and_the_last_copy_slices_permutes_and_casts(name, dtype, tmp_path, monkeypatch):
    source, filling = case(name).checkpoint, fill.fill
    config = None if name.startswith("megatron") else config_file(case(name), tmp_path)
    ckpttool.convert(source, tmp_path / "hf", "hf", config=config, dtype="fp32", weights_only=True)
    expected = load_file(tmp_path / "hf/model.safetensors")

    def with_reads_alone(*arguments):
        with monkeypatch.context() as patch:
            patch.delattr(Gatherer, "fill_piece")
            return filling(*arguments)

    monkeypatch.setattr(fill, "fill", with_reads_alone)
    state = {key: torch.empty(own.shape[::-1], dtype=dtype).t() for key, own in expected.items()}
    ckpttool.load_into({"model": state}, source, config=config)
    assert all(torch.equal(state[key], own.to(dtype)) for key, own in expected.items())


@pytest.fixture(params=["dcp", "pt"])
def sealed_run(request, tmp_path):
    """Returns a sealed save in which the weights are a third, and those weights."""
    job, path = SmallRun(tmp_path / "run", width=600).train(1).save(), tmp_path / f"sealed.{request.param}"
    ckpttool.convert(job.path, path, request.param.replace("pt", "torch"))
    assert ckpttool.verify(path, seal=True)
    return path, job.model.state_dict()


def test_a_seal_does_not_make_a_job_read_the_optimizer_that_it_leaves(sealed_run, bytes_read):
    path, weights = sealed_run
    for _ in range(2):  # the first also reads modules
        state, before = {name: torch.zeros_like(own) for name, own in weights.items()}, bytes_read()
        ckpttool.load_into({"model": state}, path)
    assert bytes_read() - before < 1.1 * sum(own.nbytes for own in weights.values())
    assert comparable(state) == comparable(weights)


def test_the_seal_still_shows_a_weight_that_was_saved_again(sealed_run):
    path, weights = sealed_run
    damage.save_instead(damage.spots(path, "model")[1], lambda value: value + 1)
    with pytest.raises(ckpttool.DamagedError, match=f"does not match .*{SEAL}"):
        ckpttool.load_into({"model": {name: torch.zeros_like(own) for name, own in weights.items()}}, path)


def test_a_job_keeps_its_empty_group(tmp_path):
    """A Trainer makes one for the norms, which LoRA leaves frozen."""
    ckpttool.convert(ZERO.checkpoint, tmp_path / "plain", "dcp")
    job = loaded_by_torch(tmp_path / "plain")
    groups = job["optimizer"]["param_groups"]
    groups.insert(0, groups[0] | {"params": []})
    dcp.save(job, checkpoint_id=tmp_path / "like")
    ckpttool.convert(ZERO.checkpoint, tmp_path / "out", "dcp", like=tmp_path / "like")
    ckpttool.load_into(state := fresh(job), ZERO.checkpoint)
    for found in (state, loaded_by_torch(tmp_path / "out")):
        assert [group["params"] for group in found["optimizer"]["param_groups"]] == [own["params"] for own in groups]
