"""What the nanotron reader reports, and each of the format's own rules."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpttool
from ckpttool.core.errors import UnsupportedError
from ckpttool.formats.nanotron.layout.slices import parse_slices
from tests.corpus import case, differing, each, exported, healthy_cases
from tests.formats.nanotron.files import EMBEDDING, edit

PIPELINED, TIED, ZERO = "v12-tp2-pp2", "v12-tied-tp2-pp2", "v12-tp2-dp2-zero1"
NEW = "converted-v15-tied-tp2-pp2-dp2-zero1"
LAYER = "model/model/decoder/0/pp_block"
QKV = f"{LAYER}/attn/qkv_proj/model_weight_pp-rank-0-of-2_tp-rank-{{}}-of-2.safetensors"
QKV_KEY = "model/model.decoder.0.pp_block.attn.qkv_proj.weight"
OPTIMIZER = "optimizer/optimizer_pp-{}-of-2_tp-{}-of-2_exp-0-of-1.pt"
ZERO_OPTIMIZER = "optimizer/optimizer_pp-0-of-1_dp-{}-of-2_tp-{}-of-2_exp-0-of-1.pt"
SCHEDULER = "lr_scheduler/lr_scheduler_pp-{}-of-2_tp-{}-of-2_exp-0-of-1.pt"


@pytest.fixture
def copy(tmp_path):
    return lambda name: case(f"nanotron/{name}").copy(tmp_path)


def published(folder):
    for part in ("optimizer", "lr_scheduler", "random"):
        shutil.rmtree(folder / part)
    (folder / "config.yaml").unlink()
    return folder


def swap(first, second):
    one, other = first.read_bytes(), second.read_bytes()
    first.write_bytes(other)
    second.write_bytes(one)


def finds(folder, code, *words, ok=False):
    report = ckpttool.verify(folder)
    matching = [str(finding) for finding in report.findings if finding.code.value == code]
    assert any(all(word in text for word in words) for text in matching), list(map(str, report.findings))
    assert report.ok == ok


def state_of(folder):
    return ckpttool.open(folder).state


@each(healthy_cases("nanotron"))
def test_state_and_topology_are_those_of_the_run(case):
    facts, opened = case.facts, ckpttool.open(case.checkpoint)
    assert not ckpttool.verify(case.checkpoint).findings
    assert [getattr(opened.topology, axis) for axis in ("tp", "pp", "dp")] == list(facts["topology"].values())[:3]
    assert opened.topology.zero_stage == facts["settings"]["zero"]
    assert (opened.state.step, opened.state.consumed_samples) == (facts["step"], facts["consumed_train_samples"])
    assert opened.state.scheduler["last_epoch"] == facts["step"]
    assert opened.state.model_config["rope_interleaved"] == facts["settings"]["rope_interleaved"]
    assert list(opened.state.parameters) == list(facts["adam"])
    for name, adam in facts["adam"].items():
        own = opened.state.parameters[name]
        expected = {"betas": tuple(adam["betas"]), "eps": adam["eps"], "weight_decay": adam["weight_decay"]}
        assert (own.step, own.settings) == (adam["step"], expected | {"lr": facts["next_lrs"][0]})


@pytest.mark.parametrize("name", [ZERO, NEW])
def test_any_deleted_or_emptied_file_is_named(copy, name):
    folder = copy(name)
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        content = path.read_bytes()
        path.write_bytes(b"")
        report = ckpttool.verify(folder, quick=True)
        assert not report.ok and str(path) in [finding.file for finding in report.findings]
        path.unlink()
        report = ckpttool.verify(folder, quick=True)
        assert str(path) in [finding.file for finding in report.findings]
        assert report.ok == (path.name == "config.yaml")  # a resume does not read it
        path.write_bytes(content)


def test_published_weights_are_healthy(copy):
    folder = published(copy(TIED))
    assert not ckpttool.verify(folder).findings
    assert state_of(folder).step == 4 and not state_of(folder).parameters
    assert not ckpttool.verify(folder, resumable=True).ok


def test_output_of_nanotrons_own_converter_is_healthy(copy):
    folder = published(copy(TIED))
    (folder / "checkpoint_metadata.json").unlink()
    assert not ckpttool.verify(folder).findings


@pytest.mark.parametrize(
    ("gone", "key"),
    [
        (f"{LAYER}/attn/qkv_proj", QKV_KEY),
        (f"{LAYER}/input_layernorm", "decoder.0.pp_block.input_layernorm.weight"),
        ("model/model/decoder/2", "decoder.2.pp_block.mlp.down_proj.weight"),
        ("model/model/lm_head", "lm_head.pp_block.weight"),
    ],
)
def test_the_config_shows_a_deleted_parameter(copy, gone, key):
    folder = published(copy(PIPELINED))
    shutil.rmtree(folder / gone)
    finds(folder, "file-missing", gone, key)


def test_the_optimizer_shows_a_deleted_parameter_of_an_unknown_model(copy):
    folder = copy(PIPELINED)
    edit(folder / "model_config.json", lambda config: config.pop("is_llama_config"))
    assert ckpttool.verify(folder).ok
    shutil.rmtree(folder / LAYER / "attn/qkv_proj")
    finds(folder, "tensor-missing", "attn/qkv_proj", QKV_KEY)


ORDER_OF_SAVING = ["model", "optimizer", "lr_scheduler", "checkpoint_metadata.json", "random", "model_config.json"]


@pytest.mark.parametrize("reached", range(len(ORDER_OF_SAVING)))
def test_a_save_that_crashed_at_any_point(copy, tmp_path, reached):
    folder = copy(PIPELINED).rename(tmp_path / "4")
    for path in map(folder.joinpath, ORDER_OF_SAVING[reached:]):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    finds(folder, "save-incomplete", "model_config.json")


def test_a_removed_optimizer_is_a_warning_and_a_removed_scheduler_is_damage(copy, tmp_path):
    folder = copy(PIPELINED)
    (folder / "optimizer").rename(tmp_path / "aside")
    finds(folder, "format-remark", "only the weights", ok=True)
    (tmp_path / "aside").rename(folder / "optimizer")
    shutil.rmtree(folder / "lr_scheduler")
    finds(folder, "file-missing", "lr_scheduler.pt")


def test_swapped_shards_are_found_without_masters(copy):
    folder = published(copy(PIPELINED))
    swap(folder / QKV.format(0), folder / QKV.format(1))
    finds(folder, "layout-mismatch", "another rank's", QKV_KEY)


def test_a_weight_of_the_wrong_shape(copy):
    folder = published(copy(PIPELINED))
    save_file({"data": torch.ones(5)}, folder / LAYER / "input_layernorm/model_weight.safetensors")
    finds(folder, "layout-mismatch", "input_layernorm", "[5]", "[24]")


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        (b"#12,24,", b"#13,25,", "coverage-gap"),
        (b"#12,24,", b"#12,25,", "file-corrupt"),
        (b";12,18,", b";11,17,", "file-corrupt"),
        (b"unsharded_shape", b"unsharded_shapf", "file-corrupt"),
        (b"(48, 24)", b"(49, 24)", "layout-mismatch"),
    ],
)
def test_a_damaged_shard_header(copy, old, new, code):
    path = copy(PIPELINED) / QKV.format(1)
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))
    finds(path.parents[7], code, "qkv_proj")


def test_slices_under_numpy_2():
    header = {
        "version": "1.5",
        "unsharded_shape": "(np.int64(32),)",
        "local_global_slices_pairs": "0,8,None#8,16,None;8,12,None#20,24,None;12,16,None#28,32,None",
    }
    slices = parse_slices(header, (16,))
    assert [str(whole) for _, whole in slices.pairs] == ["[8:16]", "[20:24]", "[28:32]"]
    assert slices.header("1.2")["unsharded_shape"] == "(32,)"


def test_files_of_an_earlier_save_at_another_topology(copy):
    folder = copy(PIPELINED)
    shutil.copy(folder / OPTIMIZER.format(0, 0), folder / "optimizer/optimizer_pp-0-of-1_tp-0-of-1_exp-0-of-1.pt")
    finds(folder, "file-stray", "optimizer_pp-0-of-1", ok=True)
    shutil.copy(folder / QKV.format(0), folder / QKV.format(0).replace("0-of-2.", "0-of-1."))
    finds(folder, "file-stale", "tp-rank-0-of-1", QKV_KEY)


def test_a_flipped_weight_bit_is_found_by_its_master(copy):
    folder = copy(PIPELINED)
    content = bytearray((folder / QKV.format(1)).read_bytes())
    content[-2] ^= 1
    (folder / QKV.format(1)).write_bytes(content)
    finds(folder, "master-mismatch", "qkv_proj")


@pytest.mark.parametrize(
    ("name", "first", "second", "code"),
    [
        (PIPELINED, OPTIMIZER.format(0, 0), OPTIMIZER.format(0, 1), "master-mismatch"),
        (PIPELINED, OPTIMIZER.format(0, 0), OPTIMIZER.format(1, 0), "tensor-missing"),
        (ZERO, ZERO_OPTIMIZER.format(0, 1), ZERO_OPTIMIZER.format(1, 1), "master-mismatch"),
    ],
)
def test_swapped_optimizer_files(copy, name, first, second, code):
    folder = copy(name)
    swap(folder / first, folder / second)
    finds(folder, code)


@pytest.mark.parametrize(
    ("stage", "index", "name"), [(0, 1, "decoder.0.pp_block.input_layernorm.weight"), (1, 1, EMBEDDING)]
)
def test_a_changed_replica_of_a_moment(copy, stage, index, name):
    folder = copy(TIED)
    edit(folder / OPTIMIZER.format(stage, 1), lambda saved: saved["state"][index]["exp_avg"].mul_(2))
    finds(folder, "replica-mismatch", "exp_avg/", name)


def test_a_rank_from_another_step(copy):
    folder = copy(PIPELINED)
    edit(folder / OPTIMIZER.format(1, 1), lambda saved: [state["step"].add_(4) for state in saved["state"].values()])
    finds(folder, "ranks-disagree", OPTIMIZER.format(1, 1), "step is 8")


def test_a_rank_with_other_hyperparameters(copy):
    folder = copy(ZERO)
    edit(folder / ZERO_OPTIMIZER.format(1, 0), lambda saved: saved["param_groups"][0].update(eps=1e-6))
    finds(folder, "ranks-disagree", ZERO_OPTIMIZER.format(1, 0), "eps is 1e-06")


def test_parameters_in_another_order(copy):
    def exchange_norms(saved):
        for table in (saved["names"], saved["state"]):
            table[1], table[4] = table[4], table[1]

    folder = copy(PIPELINED)
    edit(folder / OPTIMIZER.format(0, 1), exchange_norms)
    finds(folder, "layout-mismatch", OPTIMIZER.format(0, 1), "by position")


def test_a_parameter_without_moments(copy):
    folder = copy("v12-tp1")
    edit(next(folder.glob("optimizer/*.pt")), lambda saved: (saved["names"].pop(2), saved["state"].pop(2)))
    finds(folder, "tensor-missing", "exp_avg/", "qkv_proj")


def test_a_zero_run_of_the_wrong_length(copy):
    folder = copy(ZERO)
    edit(folder / ZERO_OPTIMIZER.format(1, 1), lambda saved: saved["state"][2].update(exp_avg=torch.ones(255)))
    finds(folder, "layout-mismatch", ZERO_OPTIMIZER.format(1, 1), "[255]", "[128]")


@pytest.mark.parametrize("path", [OPTIMIZER.format(0, 0), "lr_scheduler/lr_scheduler.pt", "random/*"])
def test_a_torch_file_of_another_kind(copy, path):
    folder = copy(PIPELINED)
    torch.save({"loss": 1.0}, victim := next(folder.glob(path)))
    finds(folder, "layout-mismatch", victim.name)


def test_an_optimizer_config_of_another_topology(copy):
    folder = copy(PIPELINED)
    edit(folder / "optimizer/optimizer_config.json", lambda config: config["parallelism"].update(tp_size="1"))
    finds(folder, "layout-mismatch", "optimizer_config.json", "TP 1")


def test_schedulers_that_disagree_or_do_not_fit_their_stage(copy):
    folder = copy(NEW)
    swap(folder / SCHEDULER.format(0, 0), folder / SCHEDULER.format(1, 0))
    finds(folder, "layout-mismatch", SCHEDULER.format(0, 0), "2 rates for 13")
    edit(folder / SCHEDULER.format(1, 1), lambda state: state.update(last_epoch=8))
    finds(folder, "ranks-disagree", SCHEDULER.format(1, 1))


@pytest.mark.parametrize(
    ("change", "code", "word", "ok"),
    [
        ({"consumed_train_samples": 97}, "layout-mismatch", "97 samples", False),
        ({"consumed_tokens_total": 5}, "format-remark", "5 tokens", True),
        ({"last_stage_idx": 1}, "file-corrupt", "last_stage_idx", False),
        ({"last_train_step": None}, "file-corrupt", "last_train_step", False),
        ({"last_train_step": 5}, "step-unexpected", "config.yaml", True),
        ({"last_train_step": 5}, "step-unexpected", "has counted 4", True),
        ({"last_train_step": 5}, "step-unexpected", "lr_scheduler", True),
    ],
)
def test_counters(copy, change, code, word, ok):
    folder = copy(NEW)
    edit(folder / "checkpoint_metadata.json", lambda metadata: metadata["metas"].update(change))
    finds(folder, code, word, ok=ok)


def test_yaml_that_was_cut_at_a_line(copy):
    path = copy(PIPELINED) / "config.yaml"
    path.write_text(path.read_text().partition("optimizer:")[0])
    finds(path.parent, "file-corrupt", "config.yaml", "cut short")


def test_a_forks_further_weight_is_read_with_a_remark(copy, tmp_path):
    folder = published(copy(PIPELINED))
    (folder / LAYER / "q_norm").mkdir()
    shutil.copy(folder / LAYER / "input_layernorm/model_weight.safetensors", folder / LAYER / "q_norm")
    finds(folder, "format-remark", "q_norm.weight", ok=True)
    tensors = exported(folder, tmp_path)
    assert tensors[QKV_KEY.replace("attn.qkv_proj", "q_norm")][1] == [24]


def test_further_tensors_in_a_weight_file_are_extras(copy, tmp_path):
    path = copy(PIPELINED) / LAYER / "input_layernorm/model_weight.safetensors"
    save_file({"data": load_file(path)["data"].clone(), "_no_weight_decay": torch.tensor(True)}, path)
    key = "extra/model.decoder.0.pp_block.input_layernorm.weight._no_weight_decay"
    assert exported(path.parents[6], tmp_path)[key] == ("BOOL", [], b"\1")


def test_older_spellings_of_file_names(copy, tmp_path):
    folder = copy(PIPELINED)
    for path in list(folder.glob("model/**/*_pp-rank-*")):
        path.rename(path.with_name(path.name.replace("model_weight", "model_model_weight.safetensors")))
    for path in list(folder.glob("optimizer/*.pt")):
        path.rename(path.with_name(path.name.replace("_exp-0-of-1", "")))
    assert not ckpttool.verify(folder).findings
    assert not differing(exported(folder, tmp_path), case(f"nanotron/{PIPELINED}").truth())


def test_expert_parallelism_is_refused_and_not_called_damage(copy):
    path = copy(PIPELINED) / OPTIMIZER.format(0, 0)
    path.rename(path.with_name(path.name.replace("exp-0-of-1", "exp-0-of-2")))
    with pytest.raises(UnsupportedError, match="expert parallelism"):
        ckpttool.verify(path.parents[1])
