"""An option that a command has no use for is named, and so is what a universal DeepSpeed file holds besides."""

import numpy as np
import pytest

import ckpttool
from ckpttool.core.arrays.lazy import constant
from ckpttool.discovery.locate import locate
from ckpttool.discovery.saves.save import read_save
from ckpttool.formats.base import ReadOptions
from tests.corpus import FIXTURES, case, config_file
from tests.damage import read
from tests.formats.deepspeed.files import edit

TABLE = 'namings: {own: {rules: [{stored: "nothing.weight", parts: model.norm.weight}]}}'


def not_needed(report):
    return sorted(text.split()[0] for text in report.assumptions if " was not needed: " in text)


@pytest.mark.parametrize("name", ["dcp/fsdp2-dp3", "deepspeed/zero2_bf16_dp2"])
def test_a_reshard_names_the_config_and_the_family_that_it_did_not_use(name, tmp_path):
    source, out = case(name), tmp_path / "out"
    (tmp_path / "family.yaml").write_text(TABLE)
    given = {"config": config_file(source, tmp_path), "family": tmp_path / "family.yaml", "dry_run": True}
    assert not_needed(ckpttool.reshard(source.checkpoint, out, dp=4, **given)) == ["--config", "--family"]
    assert not_needed(ckpttool.reshard(source.checkpoint, out, tp=2, **given)) == ["--family"]
    assert not_needed(ckpttool.reshard(source.checkpoint, out, dp=4, dry_run=True)) == []


@pytest.mark.parametrize("name", ["dcp/fsdp2-dp3", "deepspeed/zero2_bf16_dp2", "deepspeed/universal_from_zero2"])
def test_an_order_for_state_that_has_names(name, tmp_path):
    source, order = case(name).checkpoint, ["model.norm.weight"]
    assert not_needed(ckpttool.verify(source, param_order=order)) == ["--param-order"]
    assert not_needed(ckpttool.inspect(source, param_order=order)) == ["--param-order"]
    assert not_needed(ckpttool.convert(source, tmp_path / "out", "torch", param_order=order)) == ["--param-order"]


@pytest.mark.parametrize("path", ["deepspeed/zero0_fp32_dp2/checkpoint", "trainers/trainer/run/checkpoint-6"])
def test_an_order_that_is_used_is_not_called_needless(path):
    order = list(read_save(locate(FIXTURES / path), ReadOptions()).main.checkpoint.state.parameters)
    assert not_needed(ckpttool.verify(FIXTURES / path, param_order=order)) == []


def test_an_order_without_an_optimizer(tmp_path):
    report = ckpttool.convert(FIXTURES / "peft/lora-adapter/checkpoint", tmp_path / "out", "torch", param_order=["a"])
    assert not_needed(report) == ["--param-order"]


@pytest.mark.parametrize(
    ("pattern", "key"),
    [
        ("optimizer_state.pt", "extra/optimizer_state.residual"),
        ("model.norm.weight/exp_avg.pt", "extra/zero.model.norm.weight.exp_avg.residual"),
    ],
)
def test_unknown_entries_of_the_universal_layout(pattern, key, tmp_path):
    root = case("deepspeed/universal_from_zero2").copy(tmp_path)
    assert read(root).opaque == ()
    edit(root, pattern, lambda content: content.update(residual=constant(np.ones(3, np.float32))))
    assert [state.keys for state in read(root).opaque] == [(key,)]
    with pytest.raises(ckpttool.UnsupportedError, match="optimizer is not understood"):
        ckpttool.reshard(root, tmp_path / "out", dp=2)
