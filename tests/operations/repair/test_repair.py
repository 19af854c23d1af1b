"""`repair` without parity: the save's own redundancy, and other copies."""

import json
import shutil

import pytest

import ckpttool
from tests import damage
from tests.corpus import FIXTURES, case, snapshot, writable_copy
from tests.operations.repair.saves import FAULTS, FRAMEWORKS, OTHERS, each, largest, scribble, sealed
from tests.operations.runs.folders import DEEPSPEED

ZERO = "deepspeed/zero2_bf16_dp2"


def sources(report):
    return {source for file in report.files for source in file.sources}


@each(*FRAMEWORKS)
@pytest.mark.parametrize("role", ["master", "exp_avg_sq"])
def test_one_flipped_bit_is_flipped_back(name, role, tmp_path):
    before = snapshot(root := case(name).copy(tmp_path))
    spot = (damage.spots(root, role) or damage.spots(root, "model"))[-1]
    damage.flip(spot.path, spot.offset + 1, 3)
    broken = snapshot(root)
    planned = ckpttool.repair(root)
    assert (planned.repairable, planned.repaired, snapshot(root)) == (True, False, broken)
    assert ckpttool.repair(root, yes=True).repaired
    assert snapshot(root) == before
    assert not ckpttool.verify(root).findings


@each(ZERO, "megatron/v021-llama-tp2-pp2")
def test_a_weight_comes_back_from_its_master(name, tmp_path):
    before = snapshot(root := case(name).copy(tmp_path))
    spot = damage.spots(root, "model", "mlp")[0]
    scribble(spot.path, spot.offset, 8)
    assert sources(ckpttool.repair(root, yes=True)) == {"its master weights"}
    assert snapshot(root) == before


def test_a_weight_without_a_crc_takes_a_seal_to_prove(tmp_path):
    name = "nanotron/v12-tp2-dp2-zero1"
    for root, is_sealed in (case(name).copy(tmp_path / "bare"), False), (sealed(name, tmp_path)[0], True):
        before, spot = snapshot(root), damage.spots(root, "model", "mlp")[0]
        scribble(spot.path, spot.offset, 8)
        assert ckpttool.repair(root, yes=True).repaired is is_sealed
        assert (snapshot(root) == before) is is_sealed


def test_a_replica_mends_a_weight_that_has_no_master(tmp_path):
    before = snapshot(root := case("fsdp_ranks/hsdp-2x2-tied").copy(tmp_path))
    spot = damage.spots(root, "exp_avg", "mlp")[0]
    scribble(spot.path, spot.offset, 8)
    assert sources(ckpttool.repair(root, yes=True)) == {"a replica"}
    assert snapshot(root) == before


@each(*FRAMEWORKS, *OTHERS)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_sealed_save_is_mended_from_a_copy_that_is_damaged_elsewhere(name, fault, tmp_path):
    home, before = sealed(name, tmp_path)
    copy = writable_copy(home, tmp_path / "copy")
    FAULTS[fault](largest(home)[0])
    largest(copy)[1].unlink()
    assert ckpttool.repair(home, copies=[copy], yes=True).repaired
    assert snapshot(home) == before


@each(*FRAMEWORKS)
@pytest.mark.parametrize("fault", ["lost", "cut"])
def test_without_a_seal_the_crcs_of_the_copy_prove_the_file(name, fault, tmp_path):
    before = snapshot(root := case(name).copy(tmp_path))
    FAULTS[fault](damage.spots(root, "exp_avg")[0].path)
    report = ckpttool.repair(root, copies=case(name).checkpoint, yes=True)
    assert [file.proved_by for file in report.files] == ["its CRCs"]
    assert snapshot(root) == before


@pytest.mark.parametrize("is_sealed", [False, True])
def test_two_copies_of_one_file_with_different_damage_make_a_whole_one(is_sealed, tmp_path):
    root = sealed(ZERO, tmp_path)[0] if is_sealed else case(ZERO).copy(tmp_path)
    before, copy = snapshot(root), writable_copy(root, tmp_path / "copy")
    for folder, role in (root, "exp_avg"), (copy, "exp_avg_sq"):
        scribble((spot := damage.spots(folder, role)[0]).path, spot.offset)
    assert ckpttool.repair(root, copies=copy, yes=True).repaired
    assert snapshot(root) == before


@pytest.mark.parametrize("is_sealed", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_save_of_another_step_is_no_copy(is_sealed, fault, tmp_path, run):
    root = writable_copy(FIXTURES / "spoiled/global_step20", tmp_path / "global_step20")
    other = writable_copy(FIXTURES / "spoiled/global_step10", tmp_path / "other/global_step20")
    assert ckpttool.verify(root, seal=is_sealed).ok
    spot = damage.spots(root, "exp_avg")[0]
    scribble(spot.path, spot.offset) if fault == "scribbled" else FAULTS[fault](spot.path)
    before, result = snapshot(root), run("repair", root, "--from", other, "--yes")
    assert (result.exit_code, snapshot(root)) == (1, before)
    assert "Nothing was changed" in result.stdout


def test_nothing_changes_unless_every_file_can_be_mended(tmp_path, run):
    root = case(ZERO).copy(tmp_path)
    damage.flip((weight := damage.spots(root, "model")[0]).path, weight.offset)
    scribble((moment := damage.spots(root, "exp_avg")[0]).path, moment.offset)
    before, result = snapshot(root), run("repair", root, "--yes", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["repaired"], snapshot(root)) == (1, False, before)
    assert [finding["file"] for finding in report["beyond_repair"]] == [str(moment.path)]


def test_a_value_that_the_job_saved_wrong_is_beyond_repair(tmp_path):
    root = case(ZERO).copy(tmp_path)
    damage.save_instead(damage.spots(root, "model")[0], lambda value: value + 1)
    assert not ckpttool.repair(root, yes=True).ok


def test_a_copy_that_nothing_vouches_for_is_not_taken(tmp_path):
    root = case("hf/llama-sharded").copy(tmp_path)
    largest(root)[0].unlink()
    report = ckpttool.repair(root, copies=case("hf/llama-sharded").checkpoint, yes=True)
    assert not report.ok and "no seal or CRC vouches" in report.notes[0]


def test_a_sound_save_is_left_alone(tmp_path, run):
    before = snapshot(root := case(ZERO).copy(tmp_path))
    result = run("repair", root, "--yes")
    assert (result.exit_code, result.stdout, snapshot(root)) == (0, "No damage found.\n", before)
    assert run("repair", root, "--from", tmp_path / "nowhere").exit_code == 2


def test_one_file_is_mended_from_a_copy_of_another_name(tmp_path):
    ckpttool.convert(case(ZERO).checkpoint, file := tmp_path / "model.pt", "torch")
    before, copy = file.read_bytes(), shutil.copy(file, tmp_path / "backup.pt")
    scribble(file)
    assert ckpttool.repair(file, copies=copy, yes=True).repaired
    assert file.read_bytes() == before


def test_verify_says_when_damage_is_repairable(tmp_path, run):
    root = case(ZERO).copy(tmp_path)
    damage.flip((spot := damage.spots(root, "exp_avg")[0]).path, spot.offset)
    result = run("verify", root)
    assert (result.exit_code, "ckpttool repair" in result.stdout) == (1, True)
    assert json.loads(run("verify", root, "--json").stdout)["repairable"] is True
    scribble(spot.path, spot.offset + 8)
    assert "repairable" not in run("verify", root).stdout


def test_latest_prefers_a_repair_to_a_rollback(tmp_path, run):
    folder, saves = DEEPSPEED.run(tmp_path, 1, 2, 3)
    ckpttool.verify(saves[2], seal=True, parity=1)
    before = snapshot(saves[2])
    for step in (2, 3):
        largest(saves[step])[0].unlink()
    assert run("latest", folder).stdout.strip() == str(saves[1])
    assert run("latest", folder, "--repair").stdout.strip() == str(saves[2])
    assert snapshot(saves[2]) == before
