"""nanotron 0.4 resumes what we write, and saves the same files itself. All runs share one process."""

import json
import shutil

import ckpttool
from tests.corpus import case, differing
from tests.formats.nanotron.files import described, edit
from tests.judges import judge

TO_OLD = {"version": "1.2"}
# Each is started from the `config.yaml` that we wrote.
RESUMES = {
    "tp-and-pp-grow": ("v12-tp1", (2, 2, 1, 0), {}),
    "tp-and-pp-shrink-into-uneven-zero-1": ("v12-tp2-pp2", (1, 1, 3, 1), {}),
    "zero-1-to-0-and-dp-shrinks": ("v12-tp2-dp2-zero1", (2, 1, 1, 0), {}),
    "tied-onto-one-stage": ("v12-tied-tp2-pp2", (1, 1, 2, 0), {}),
    "from-version-1.5": ("converted-v15-tied-tp2-pp2-dp2-zero1", (1, 2, 2, 1), TO_OLD),
}
# Eleven layers, an odd vocabulary and no masters, none of which a fixture has.
FRESH = "--hidden 12 --heads 6 --kv-heads 3 --intermediate 9 --layers 11 --vocab 201 --tie --no-fp32-accumulator"
FRESH_FROM, FRESH_TO = (3, 1, 1, 0), (1, 3, 2, 1)


def flags(topology):
    return [word for axis, n in zip(("tp", "pp", "dp", "zero"), topology, strict=True) for word in (f"--{axis}", n)]


def reshard(source, output, topology, settings=None):
    degrees = dict(zip(("tp", "pp", "dp", "zero_stage"), topology, strict=True))
    ckpttool.reshard(source, output, **degrees, settings=settings or {})
    return output


def run_all(scratch, runs):
    (scratch / "runs").write_text(json.dumps({name: list(map(str, words)) for name, words in runs.items()}))
    judge("nanotron-0.4", "nanotron/batch.py", scratch / "runs")
    return json.loads((scratch / "runs.results").read_text())


def test_nanotron_resumes_every_kind_of_change(tmp_path):
    runs = {}
    for name, (source, topology, settings) in RESUMES.items():
        found = case(f"nanotron/{source}")
        output = reshard(found.checkpoint, tmp_path / name, topology, settings)
        runs[name] = ["resume.py", output, "--case", found.folder, "--own-config", *flags(topology)]

    found = case("nanotron/v12-tp2-pp2")
    shutil.copytree(found.checkpoint, tmp_path / "run/4")
    (tmp_path / "run/latest.txt").write_text("4")
    output = reshard(tmp_path / "run", tmp_path / "new-run", (1, 3, 1, 0))
    runs["run-folder"] = ["resume.py", output, "--case", found.folder, *flags((1, 3, 1, 0))]

    control = reshard(found.checkpoint, tmp_path / "control", (1, 1, 1, 0))
    edit(next(control.glob("optimizer/*.pt")), lambda saved: saved["state"][2]["exp_avg"][0, 0].neg_())
    runs["control"] = ["resume.py", control, "--case", found.folder, "--load-only", *flags((1, 1, 1, 0))]

    results = run_all(tmp_path, runs)
    assert "qkv_proj.weight differs in 1 of" in results.pop("control")["output"]
    assert not {name: result["output"] for name, result in results.items() if result["code"]}


def test_our_files_are_those_that_nanotron_saves_at_the_target(tmp_path):
    topologies = {"narrow": FRESH_FROM, "deep": FRESH_TO}
    saves = {name: ["save.py", tmp_path / name, *FRESH.split(), *flags(at)] for name, at in topologies.items()}
    assert not [result["output"] for result in run_all(tmp_path, saves).values() if result["code"]]
    for source, target in (("narrow", "deep"), ("deep", "narrow")):
        ours = reshard(tmp_path / source / "checkpoint", tmp_path / f"ours-{target}", topologies[target])
        theirs = tmp_path / target / "checkpoint"
        assert not differing(described(ours, values=False), described(theirs, values=False))
