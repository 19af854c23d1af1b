"""Small chunks are scanned from columns and screened together. That must end as it does one chunk at a time."""

import random

import numpy as np
import pytest

import ckpttool
from ckpttool.engine.batches import UNSCREENED
from ckpttool.formats.common.dcp_store.read import Store
from tests import damage
from tests.corpus import case, writable_copy

ROLES = ("model", "exp_avg", "exp_avg_sq")
VALUES = (np.nan, np.inf, -np.inf, -1.0, 0.0, 1e3, 1e30)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("chunks") / "dp8"
    ckpttool.reshard(case("dcp/fsdp2-dp3").checkpoint, path, dp=8)
    next(path.glob("*seal*")).unlink()  # it would find every change by itself
    return path


def chunk_by_chunk(path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ckpttool.engine.small_chunks._owner", lambda *_: None)
        patch.setattr("ckpttool.engine.walk.screened_together", lambda bands, *_: [UNSCREENED] * len(bands))
        return ckpttool.verify(path)


def test_only_the_first_chunk_of_a_kind_is_opened(saved, monkeypatch):
    opened, open_item = set(), Store._open
    monkeypatch.setattr(Store, "_open", lambda *own: opened.add(own[2]) or open_item(*own))
    assert chunk_by_chunk(saved).ok
    everything = len(opened)
    opened.clear()
    assert ckpttool.verify(saved).ok
    assert len(opened) < everything / 4


@pytest.mark.parametrize("seed", range(4))
def test_flipped_bits(seed, saved, tmp_path):
    pick, root = random.Random(seed), writable_copy(saved, tmp_path / "copy")
    for file in root.glob("*.distcp"):
        for _ in range(3):
            damage.flip(file, pick.randrange(file.stat().st_size), pick.randrange(8))
    found = ckpttool.verify(root)
    assert found == chunk_by_chunk(root) and not found.ok


@pytest.mark.parametrize("value", VALUES)
def test_wrong_values_under_valid_checksums(value, saved, tmp_path):
    pick, root = random.Random(str(value)), writable_copy(saved, tmp_path / "copy")
    for spot in [pick.choice(damage.spots(root, role)) for role in ROLES]:
        damage.save_instead(spot, lambda _: value)
    found = ckpttool.verify(root)
    assert found == chunk_by_chunk(root) and found.findings
