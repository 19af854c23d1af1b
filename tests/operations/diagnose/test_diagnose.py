"""`diagnose`, and the commands that go by it, on runs that torch trains in this process."""

import json
import random
import shutil
import subprocess
import threading

import pytest
import torch

import ckpttool
from ckpttool import Health, SaveState, UsageError
from ckpttool.operations.diagnose.summaries import FOLDER
from tests import damage
from tests.corpus import FIXTURES, each, healthy_cases, snapshot, writable_copy
from tests.small_runs import Lion, SmallRun, spoiled_run

WEIGHT = "layers.1.weight"


def found(folder, **options):
    return [(finding.step, finding.code) for finding in ckpttool.diagnose(folder, **options).findings]


def health(folder):
    return [save.health.value for save in ckpttool.diagnose(folder).saves]


def test_the_step_the_tensor_and_the_file_are_named(tmp_path, run):
    folder = spoiled_run(tmp_path / "run").folder
    report = json.loads((done := run("diagnose", folder, "--json")).stdout)
    assert (done.exit_code, report["last_healthy_step"]) == (1, 10)
    (finding,) = report["findings"]
    assert (finding["step"], finding["code"], finding["proved"], finding["ranks"]) == (15, "bound-broken", True, [0])
    assert (finding["tensors"], finding["files"]) == ([f"exp_avg_sq/{WEIGHT}"], [f"{folder}/step-15/__0_0.distcp"])
    assert "element [3, 4]" in finding["message"]
    assert [save["health"] for save in report["saves"]] == ["healthy"] * 2 + ["unhealthy"] + ["tainted"] * 2


def test_the_last_line_rolls_back(tmp_path, run):
    folder = spoiled_run(tmp_path / "a run").folder
    subprocess.run(
        run("diagnose", folder).stdout.splitlines()[-1].removeprefix("To roll back: "), shell=True, check=True
    )
    assert ckpttool.latest(folder).step == 10
    assert ckpttool.diagnose(folder).ok


@pytest.mark.parametrize("seed", range(40))
def test_no_healthy_run_raises_an_alarm(seed, tmp_path):
    chance = random.Random(seed)
    betas = {"betas": chance.choice([(0.9, 0.95), (0.9, 0.999), (0.95, 0.99), (0.0, 0.99)])}
    optimizer = chance.choice([*[torch.optim.AdamW] * 5, torch.optim.Adam, torch.optim.NAdam, torch.optim.RAdam, Lion])
    dtype, rate = chance.choice([torch.float32, torch.float32, torch.bfloat16]), 10 ** chance.uniform(-6, -1.5)
    run = SmallRun(tmp_path, optimizer, dtype, seed, chance.choice([8, 24]), lr=rate, **betas)
    gaps, schedulers = [chance.choice([1, 2, 7, 40]) for _ in range(4)], torch.optim.lr_scheduler
    run.scheduler = chance.choice(
        [
            lambda: None,
            lambda: schedulers.OneCycleLR(run.optimizer, rate, sum(gaps) + 10),
            lambda: schedulers.LinearLR(run.optimizer, 1e-3, total_iters=sum(gaps)),
            lambda: schedulers.CosineAnnealingWarmRestarts(run.optimizer, 7),
            lambda: schedulers.LambdaLR(run.optimizer, lambda step: min(step, 3)),
        ]
    )()
    for gap in gaps:
        run.train(gap).save()
    report = ckpttool.diagnose(tmp_path)
    assert (report.findings, report.last_healthy_step) == ((), sum(gaps))


@each(healthy_cases("dcp", "deepspeed", "megatron", "nanotron", "fsdp_ranks"))
def test_every_fixture_is_healthy(case, tmp_path):
    report = ckpttool.diagnose(case.copy(tmp_path))
    assert (report.exit_code, report.findings) == (0, ())


@pytest.mark.parametrize("name", ["trainer", "trainer-lora", "lightning-two-optimizers", "accelerate-two-models"])
def test_a_trainer_s_run_is_healthy(name, tmp_path):
    folder = writable_copy(FIXTURES / "trainers" / name / "run", tmp_path / "run")
    assert set(health(folder / "checkpoints" if name.startswith("accelerate") else folder)) == {"healthy"}


@pytest.mark.parametrize(
    ("optimizer", "settings", "slot", "factor", "code"),
    [
        (torch.optim.AdamW, {}, "weight", 1e3, "bound-broken"),
        (torch.optim.AdamW, {}, "exp_avg", float("nan"), "value-nonfinite"),
        (torch.optim.AdamW, {}, "exp_avg_sq", 2.0**64, "moment-spike"),
        (torch.optim.AdamW, {"amsgrad": True}, "max_exp_avg_sq", 0.01, "bound-broken"),
        (torch.optim.Adagrad, {}, "sum", 0.01, "bound-broken"),
        (torch.optim.Adagrad, {}, "weight", 1e3, "bound-broken"),
        (Lion, {}, "weight", 1e3, "bound-broken"),
    ],
)
def test_one_wrong_element(optimizer, settings, slot, factor, code, tmp_path):
    run = SmallRun(tmp_path, optimizer, **settings).saves(2).train(5)
    run.memory(slot)[2, 2] *= factor
    run.save()
    (finding,) = ckpttool.diagnose(tmp_path).findings
    assert (finding.step, finding.code, finding.proved) == (15, code, code != "moment-spike")
    assert finding.tensors[0].endswith(WEIGHT)


def test_weights_that_do_not_follow_their_moments(tmp_path):
    run = SmallRun(tmp_path).saves(2)
    kept = run.memory("weight").clone()
    run.train(5).memory("weight").copy_(kept)
    (finding,) = ckpttool.diagnose(run.save().folder).findings
    assert (finding.code, finding.proved, finding.tensors) == ("parameter-stopped", True, (f"model/{WEIGHT}",))


def with_max_norm(folder, limit=1.0):
    run = SmallRun(folder)
    run.model["embed"].max_norm = limit
    return run


@pytest.mark.parametrize("limit", [0.1, 1.0, 4.0])
def test_an_embedding_with_max_norm_is_healthy(limit, tmp_path):
    report = ckpttool.diagnose(with_max_norm(tmp_path, limit).saves(4, every=2).folder)
    assert report.findings == () and "max_norm" in report.saves[1].notes[0]


@pytest.mark.parametrize("has_max_norm", [False, True])
@pytest.mark.parametrize(
    "fault",
    [
        lambda rows: rows[35, 3:4].mul_(1e-3),
        lambda rows: rows[35].zero_(),
        lambda rows: rows[30:].zero_(),
        lambda rows: rows[30:].normal_(0, 1e-3),
        lambda rows: rows[30:].mul_(0.5),
        lambda rows: rows[30:].copy_(rows[30:].flip(0)),
    ],
)
def test_a_fault_in_an_embedding_is_not_taken_for_max_norm(fault, has_max_norm, tmp_path):
    run = with_max_norm(tmp_path, 1.0 if has_max_norm else None).saves(1, every=2).train(2)
    fault(run.model["embed"].weight.data)
    assert found(run.save().folder) == [(4, "bound-broken")]


def test_a_deliberate_freeze_is_accepted_once(tmp_path):
    run = SmallRun(tmp_path / "run").saves(2)
    run.model["layers"][1].requires_grad_(False)
    folder = run.saves(2).folder
    assert found(folder) == [(15, "parameter-stopped")]
    assert found(folder, accept=[15]) == found(folder) == found(shutil.copytree(folder, tmp_path / "copy")) == []
    assert ckpttool.latest(folder, healthy=True).step == 20
    with pytest.raises(UsageError, match="--accept 10: nothing was found"):
        ckpttool.diagnose(folder, accept=[10])


def with_heads(folder, names, idle):
    """Two saves in which each head has batches, and a third since which the `idle` ones had none."""
    run = SmallRun(folder)
    for name in names:
        *outer, last = name.split(".")
        module = run.model
        for word in outer:
            if word not in module:
                module[word] = torch.nn.ModuleDict()
            module = module[word]
        module[last] = torch.nn.Linear(24, 7)
    run.optimizer = torch.optim.AdamW(run.model.parameters())
    for used in names, names, [name for name in names if name not in idle]:
        for _ in range(3):
            for name in used:
                run.model.get_submodule(name)(torch.randn(24)).square().sum().backward()
            run.train(1)
        run.save()
    return folder


@pytest.mark.parametrize("names", [("heads.qa", "heads.ner"), ("heads.0", "heads.1"), ("v_head", "lm_head")])
def test_a_head_without_batches_is_noted(names, tmp_path):
    report = ckpttool.diagnose(with_heads(tmp_path, names, names[:1]))
    assert report.findings == () and f"{names[0]}.weight had no gradient" in report.saves[-1].notes[0]


@pytest.mark.parametrize(
    "names", [("lm_head",), ("blocks.0.heads.0", "blocks.0.heads.1"), ("v_head.dense", "v_head.out", "lm_head")]
)
def test_an_only_head_an_attention_head_and_half_a_head_must_not_stop(names, tmp_path):
    assert found(with_heads(tmp_path, names, names[:1])) == [(9, "parameter-stopped")]


def test_damaged_files_taint_no_later_save(tmp_path):
    folder = SmallRun(tmp_path).saves(3).folder
    (spot,) = damage.spots(folder / "step-10", "exp_avg", WEIGHT)
    damage.flip(spot.path, spot.offset + 3, 6)
    report = ckpttool.diagnose(folder)
    assert [(finding.step, finding.code) for finding in report.findings] == [(10, "checksum-mismatch")]
    assert (report.last_healthy_step, report.rollback, report.exit_code) == (15, None, 1)


def test_a_new_save_costs_one_comparison_and_no_save_is_changed(tmp_path, bytes_read):
    run = SmallRun(tmp_path, width=200).saves(6)
    saves, size = snapshot(tmp_path), ckpttool.inspect(run.path).bytes
    first = ckpttool.diagnose(tmp_path)
    assert {path: data for path, data in snapshot(tmp_path).items() if not path.startswith(FOLDER)} == saves
    start = bytes_read()
    assert ckpttool.diagnose(tmp_path) == first
    assert bytes_read() - start < size / 10
    assert ckpttool.diagnose(run.saves(1).folder).last_healthy_step == 35
    assert bytes_read() - start < 4 * size


def test_summaries_follow_a_save_that_is_written_again(tmp_path):
    folder, sound = spoiled_run(tmp_path / "run").folder, SmallRun(tmp_path / "sound", betas=(0.9, 0.95)).saves(3).path
    assert found(folder) == [(15, "bound-broken")]
    shutil.rmtree(folder / "step-15")
    assert health(folder) == ["healthy"] * 2 + ["unhealthy"] + ["tainted"] * 2, "a deleted save still taints"
    shutil.copytree(sound, folder / "step-15")
    assert ckpttool.diagnose(folder).saves[2].health is Health.HEALTHY


def test_a_broken_summary_is_made_again_and_a_later_one_refused(tmp_path):
    folder = spoiled_run(tmp_path).folder
    report = ckpttool.diagnose(folder)
    (folder / FOLDER / "step-15.json").write_text('{"version": 1, "na')
    assert ckpttool.diagnose(folder) == report
    (folder / FOLDER / "step-15.json").write_text('{"version": 2}')
    assert "upgrade ckpttool" in ckpttool.diagnose(folder).saves[2].reason


def test_a_run_where_no_summary_can_be_kept(tmp_path):
    folder = spoiled_run(tmp_path).folder
    (folder / FOLDER).write_text("")
    report = ckpttool.diagnose(folder)
    assert report.last_healthy_step == 10
    assert "no summary was kept" in report.notes[0]


def test_a_change_of_framework_within_one_folder(tmp_path):
    folder = spoiled_run(tmp_path / "run", after=0).folder
    ckpttool.convert(folder / "step-15", tmp_path / "zero", "deepspeed", dp=3, allow_loss="all")
    shutil.rmtree(folder / "step-15")
    shutil.copytree(tmp_path / "zero", folder, dirs_exist_ok=True)
    (finding,) = ckpttool.diagnose(folder).findings
    assert (finding.step, finding.code, len(finding.ranks)) == (15, "bound-broken", 1)


def test_two_jobs_are_not_taken_for_one(tmp_path):
    runs = [SmallRun(tmp_path / f"job{seed}", seed=seed).saves(3, 4 + seed).folder for seed in (0, 1)]
    with pytest.raises(UsageError, match="interleave"):
        ckpttool.diagnose(runs)


def test_latest_and_prune_keep_to_the_last_healthy_save(tmp_path):
    folder = spoiled_run(tmp_path).folder
    assert ckpttool.latest(folder).step == 25
    report = ckpttool.latest(folder, healthy=True)
    assert (report.step, [save.state for save in report.passed_over]) == (10, [SaveState.UNHEALTHY] * 3)
    assert "follows from step-15" in report.passed_over[0].reason
    ckpttool.prune(folder, 1, healthy=True, yes=True)
    assert sorted(path.name for path in folder.glob("step-*")) == ["step-10", "step-15", "step-20", "step-25"]
    assert ckpttool.latest(folder, healthy=True).step == 10
    with pytest.raises(UsageError, match="--quick"):
        ckpttool.latest(folder, healthy=True, quick=True)


def test_saves_that_a_rollback_abandoned_never_pass_for_healthy(tmp_path):
    def as_zero(source, step):
        shutil.rmtree(folder / f"global_step{step}", ignore_errors=True)
        ckpttool.convert(source / f"step-{step}", tmp_path / "zero", "deepspeed", allow_loss="all", force=True)
        shutil.copytree(tmp_path / "zero", folder, dirs_exist_ok=True)

    folder, spoiled = tmp_path / "run", spoiled_run(tmp_path / "spoiled").folder
    for step in (5, 10, 15, 20, 25):
        as_zero(spoiled, step)
    assert ckpttool.diagnose(folder).rollback == f"ckpttool latest {folder} --healthy --set-pointer"
    ckpttool.latest(folder, healthy=True, set_pointer=True)
    assert (folder / "latest").read_text() == "global_step10"
    as_zero(SmallRun(tmp_path / "sound", betas=(0.9, 0.95)).saves(3).folder, 15)
    assert health(folder) == ["healthy"] * 3 + ["abandoned"] * 2
    assert ckpttool.diagnose(folder).ok
    assert ckpttool.latest(folder, healthy=True).step == 15


def test_watch_diagnoses_saves_as_they_arrive(tmp_path):
    source, folder, stop = spoiled_run(tmp_path / "source").folder, tmp_path / "run", threading.Event()
    folder.mkdir()
    (source / "step-5").rename(folder / "step-5")
    hook = ["sh", "-c", f"echo $CKPTTOOL_STEP >> {tmp_path}/paged"]
    options = {"poll": 0.01, "settle": 0, "metrics": tmp_path / "run.prom", "on_failure": hook, "stop": stop}
    states = []
    for report in ckpttool.watch(folder, diagnose=True, **options):
        states.append(report.state.value)
        stop.set() if report.step == 20 else (source / f"step-{report.step + 5}").rename(
            folder / f"step-{report.step + 5}"
        )
    assert states == ["good", "good", "unhealthy", "unhealthy"]
    assert (tmp_path / "paged").read_text().split() == ["15", "20"]
    metrics = {line.split("{")[0]: line.split()[-1] for line in (tmp_path / "run.prom").read_text().splitlines()}
    assert (metrics["ckpttool_last_healthy_step"], metrics["ckpttool_unhealthy_total"]) == ("10", "2")


@pytest.mark.parametrize("per_update", [2, 4, 4096])
def test_a_step_may_count_more_than_updates(per_update, tmp_path):
    """As with micro-batches, tokens, or Lightning's sum over two optimizers."""
    run = SmallRun(tmp_path)

    def save_after(updates):
        run.train(updates).step += updates * (per_update - 1)
        run.save()

    for _ in range(3):
        save_after(5)
    assert found(tmp_path) == []
    run.optimizer.state.clear()
    save_after(20)
    assert found(tmp_path) == [(35 * per_update, "optimizer-lost")]


def test_a_finding_in_a_save_without_a_step_can_be_accepted(tmp_path, run):
    job = SmallRun(tmp_path)
    for epoch in (1, 2):
        job.train(5).memory("weight")[3, 4] = 10.0**epoch
        state = {"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict()}
        torch.save(state, tmp_path / f"epoch_{epoch}.pt")
    said = run("diagnose", tmp_path).stdout
    assert "Proved at epoch_2.pt" in said and "at no step" not in said
    assert ckpttool.diagnose(tmp_path, accept=[2]).ok and ckpttool.diagnose(tmp_path).ok
