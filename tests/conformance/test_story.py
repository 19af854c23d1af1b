"""Train, save several times, lose the newest save, find the last good one, and go on with fewer ranks."""

import json

from tests.corpus import writable_copy
from tests.judges import judge
from tests.operations.runs.folders import tear


def test_deepspeed(tmp_path, run):
    trained = tmp_path / "case"
    judge("deepspeed", "deepspeed/save.py", trained, "--stage", 2, "--dp", 3, "--steps", 3, "--also-save", 1, 2, 4)
    folder = trained / "checkpoint"
    tear(folder / "global_step4")
    torn = writable_copy(folder, tmp_path / "torn")

    found = run("latest", folder, "--resumable", "--set-pointer").stdout.strip()
    assert found == str(folder / "global_step3")
    assert run("prune", folder, "--keep", 1, "--yes").exit_code == 0
    assert sorted(path.name for path in folder.iterdir()) == ["global_step3", "global_step4", "latest"]
    assert run("reshard", found, tmp_path / "fewer" / "global_step3", "--dp", 2).exit_code == 0

    resumes = {"torn": [torn], "unchanged": [folder], "fewer": [tmp_path / "fewer", "--tag", "global_step3", "--dp", 2]}
    commands = {name: list(map(str, ["resume", *words, "--case", trained])) for name, words in resumes.items()}
    (tmp_path / "commands.json").write_text(json.dumps(commands))
    judge("deepspeed", "deepspeed/batch.py", tmp_path / "commands.json")
    results = json.loads((tmp_path / "commands.json.results").read_text())
    assert {name: r["status"] for name, r in results.items()} == {"torn": 1, "unchanged": 0, "fewer": 0}, results


def test_megatron_follows_the_pointers_that_were_set(tmp_path, run):
    import torch

    # Saved here, since its losses must be equal to the bit, and they differ from one kind of CPU to another.
    trained = tmp_path / "case"
    judge(
        "megatron-0.21", "megatron/save.py", trained, "--layers", 1, "--sharding", "none", "--torch-adam", "--steps", 3
    )
    folder = trained / "checkpoint"
    newest = writable_copy(folder / "iter_0000003", folder / "iter_0000004")
    (folder / "latest_checkpointed_iteration.txt").write_text("4")
    state = torch.load(newest / "train_state.pt") | {"step": torch.tensor(4)}
    torch.save(state, folder / "latest_train_state.pt")
    tear(newest)
    assert run("latest", folder, "--set-pointer").exit_code == 0
    judge("megatron-0.21", "megatron/resume.py", folder, "--case", trained)
