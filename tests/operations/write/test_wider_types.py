"""A wider type comes from the masters, unless the user has given up the optimizer by name."""

import pytest
import torch
from safetensors.torch import load_file

import ckpttool
from tests import damage
from tests.corpus import case


@pytest.mark.parametrize(("allowed", "role"), [((), "master"), ("all", "master"), ("optimizer", "model")])
def test_only_the_optimizers_own_loss_costs_the_masters_bits(allowed, role, tmp_path):
    source, out = case("deepspeed/zero2_bf16_dp2"), tmp_path / "out.safetensors"
    ckpttool.convert(source.checkpoint, out, "safetensors", weights_only=True, dtype="fp32", allow_loss=allowed)
    true = load_file(source.folder / "truth.safetensors")[f"{role}/lm_head.weight"]
    assert torch.equal(load_file(out)["model/lm_head.weight"], true.float())


def test_all_gives_up_damaged_masters_unless_their_bits_are_wanted(tmp_path):
    source = case("deepspeed/zero2_bf16_dp2").copy(tmp_path)
    damage.save_instead(damage.spots(source, "master")[0], lambda value: value + 1)
    ckpttool.convert(source, tmp_path / "narrow.safetensors", "safetensors", weights_only=True, allow_loss="all")
    with pytest.raises(ckpttool.DamagedError):
        ckpttool.convert(source, tmp_path / "wide.pt", "torch", weights_only=True, dtype="fp32", allow_loss="all")
