"""The manual's commands run as shown, and what it says of options, JSON and exit codes is what the code does."""

import ast
import inspect
import json
import re
import subprocess

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import get_state_dict

import ckpttool
from ckpttool import Code
from ckpttool.checks.progress.symptoms import Sign
from ckpttool.cli import COMMANDS
from ckpttool.formats.registry import TARGETS
from tests import manual, options_page, surface
from tests.corpus import ROOT, case
from tests.manual import PAGES, blocks, calls, section, spans, table_rows

NEEDS_A_STORE = "docs/object-stores.md"  # test_manual.py and test_hub.py follow it
OF_OTHER_PROGRAMS = {"--fast", "--finetune", "--vocab-file", "--resume_from_checkpoint", "--async-save"}
OF_OTHER_PROGRAMS |= {"--allow-overwrite", "--fixtures", "--judges", "--strict"}
OF_OTHER_PROGRAMS |= {"--load", "--ckpt-format", "--dist-ckpt-optim-fully-reshardable"}
JSON_SECTIONS = {
    "inspect": ["inspect", "shown"],
    "verify": ["verify"],
    "reshard and convert": ["reshard", "convert", "edit", "salvage", "average"],
    "diff": ["diff"],
    "latest, watch and prune": ["latest", "verify --all", "verify --wait", "prune"],
    **{name: [name] for name in ("repair", "diagnose", "prepare", "interval")},
}
RUN_ELSEWHERE = {
    ("docs/api.md", "python"): 4,
    ("docs/formats/exports.md", "python"): 1,
    ("docs/scale.md", "python"): 1,
    ("docs/guides/guard.md", "python"): 3,  # conformance/test_guard.py
    ("docs/guides/guard.md", "bash"): 1,  # test_packaging.py
    ("docs/scale.md", "bash"): 1,  # engine/distributed/test_slurm.py
}
"""The snippets that need more than a folder of examples, and so have tests of their own."""
SOURCE = "\n".join(path.read_text() for path in (ROOT / "ckpttool").rglob("*.py"))

each_page = pytest.mark.parametrize("page", PAGES)


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    """The dotted paths in each kind of JSON."""
    manual.make_examples(folder := tmp_path_factory.mktemp("examples"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        paths = {}
        for kind, _, _, value in surface.results():
            paths.setdefault(kind, set()).update(path for path, _ in surface.json_paths(value))
        return paths


def add_published_models(folder):
    """Two models that the manual names and no fixture is: the tiny Llama as FP8, and with Phi-3's fused projections."""
    llama = case("hf/llama-sharded").checkpoint
    config = json.loads((llama / "config.json").read_text())
    weights = {name: w for file in llama.glob("*.safetensors") for name, w in load_file(file).items()}
    matrices = [name for name in weights if name.endswith("_proj.weight")]
    fp8 = {name: weights[name].to(torch.float8_e4m3fn) for name in matrices}
    fp8 |= {f"{name}_scale": torch.tensor(0.5) for name in matrices}
    fused = dict(weights)
    for block, whole, parts in (("self_attn", "qkv", ("q", "k", "v")), ("mlp", "gate_up", ("gate", "up"))):
        for layer in range(config["num_hidden_layers"]):
            name = f"model.layers.{layer}.{block}.{{}}_proj.weight".format
            fused[name(whole)] = torch.cat([fused.pop(name(part)) for part in parts])
    for name, tensors, own in (
        ("model-fp8", weights | fp8, {"quantization_config": {"quant_method": "fp8"}}),
        ("Phi-3-mini", fused, {"model_type": "phi3"}),
    ):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config | own))
        save_file(tensors, folder / name / "model.safetensors")
    (folder / "phi3.yaml").write_text(blocks(PAGES["docs/families.md"], "yaml")[0])


@pytest.mark.parametrize("page", [page for page in PAGES if any(manual.steps(PAGES[page])) and page != NEEDS_A_STORE])
def test_commands_run_and_transcripts_are_true(page, examples, run):
    add_published_models(examples)
    manual.follow(PAGES[page], run)


def test_a_transcript_that_is_wrong_is_noticed():
    step = manual.Step("", "first\n...\nlast\n")
    assert step.shows("first\na\nb\nlast\n")
    assert not any(map(step.shows, ["first\nlast\n", "first\na\nlast\nmore\n", "First\na\nlast\n"]))


@each_page
def test_every_other_command_line_parses(page):
    """Those in scripts for a cluster, and in running text."""
    assert not any(map(calls, blocks(PAGES[page], "", "text"))), "mark it as sh, console or bash, so that it is tested"
    for script in blocks(PAGES[page], "bash"):
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    for arguments in (call for text in [*blocks(PAGES[page], "bash"), *spans(PAGES[page])] for call in calls(text)):
        if arguments[1:] and arguments[0] != "COMMAND":
            manual.parse(arguments)
    for script in re.findall(r"\bscripts/[\w.]*\w", PAGES[page]):
        assert (ROOT / script).is_file()


@pytest.mark.parametrize("name", COMMANDS)
def test_the_example_in_each_help_runs(name, examples, run):
    shown = re.search(r"Example:\n(.*?)\n\n", run(name, "--help").stdout, re.DOTALL)[1]
    assert {arguments[0] for arguments in calls(shown)} == {name}
    for arguments in calls(shown):
        manual.parse(arguments)
        if name != "watch":  # it never ends
            assert (done := run(*arguments)).exit_code == 0, done.output


def test_the_overview_has_an_example_of_each_command_that_runs(examples, run):
    shown = calls("\n".join(re.findall(r"^ +ckpttool .*", run("--help").stdout, re.MULTILINE)))
    assert [name for name, *_ in shown] == list(COMMANDS)
    for arguments in shown:
        manual.parse(arguments)
        assert arguments[0] == "watch" or (done := run(*arguments)).exit_code == 0, done.output


@pytest.mark.parametrize("line", [line for lines in surface.WRITERS.values() for line in lines])
def test_the_help_lists_the_keys_that_a_writer_takes(line, examples, run):
    name, source, *target = line.split()
    listed = run(name, "--help").stdout.partition("Keys of --set")[2]
    keys = re.search(rf"^  {target[1] if target else ckpttool.inspect(source).format} +(.+(\n   .+)*)", listed, re.M)
    assert set(keys[1].replace(",", "").split()) - {"trainer"} == set(surface.set_keys(line))


def test_the_overview_cuts_no_line_short(run):
    assert not re.search(r"\w\.\.\.$", run("--help").stdout, re.MULTILINE)


def test_examples_of_the_api(examples, capsys):
    exec("\n".join(blocks(PAGES["docs/api.md"], "python")), {})
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "deepspeed 3 ZeRO-2, DP 2",
        "torch.Size([13, 18]) (13, 0) (37, 18)",
    ]


def test_no_snippet_is_without_a_test():
    found = {(page, kind): len(blocks(PAGES[page], kind)) for page in PAGES for kind in ("python", "bash")}
    assert {where: count for where, count in found.items() if count} == RUN_ELSEWHERE


def test_the_example_of_load_into(examples):
    def job():
        optimizer = torch.optim.AdamW((model := torch.nn.Linear(3, 2)).parameters())
        return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1)}

    saved, names = job(), job() | {"run": "saved"}
    saved["model"](torch.ones(3)).sum().backward()
    saved["optimizer"].step()
    weights, moments = get_state_dict(saved["model"], saved["optimizer"])
    dcp.save(saved | {"model": weights, "optimizer": moments, "step": 1}, checkpoint_id="saved")
    exec(blocks(PAGES["docs/scale.md"], "python")[0], names)
    assert torch.equal(names["model"].weight, saved["model"].weight) and names["state"]["step"] == 1


def test_the_example_of_h5py(examples):
    ckpttool.convert("run", "state.h5", "hdf5")
    exec(blocks(PAGES["docs/formats/exports.md"], "python")[0], names := {})
    assert names["weight"].tobytes() == case("megatron/v021-llama-tp2-pp2").truth()["model/output_layer.weight"][2]


@each_page
def test_calls_in_python_fit_the_signatures(page):
    """Also those in running text."""
    for code in [*blocks(PAGES[page], "python"), *(s for s in spans(PAGES[page]) if re.match(r"ckpttool\.\w+\(", s))]:
        for call in (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call)):
            if name := re.fullmatch(r"ckpttool\.(\w+)", ast.unparse(call.func)):
                keywords = dict.fromkeys(keyword.arg for keyword in call.keywords)
                inspect.signature(getattr(ckpttool, name[1])).bind(*call.args, **keywords)


def test_every_public_name_is_documented():
    assert set(ckpttool.__all__) - set(re.findall(r"\w+", " ".join(spans(PAGES["docs/api.md"])))) == set()


def test_the_page_of_options_is_the_command_lines():
    assert options_page.PAGE.read_text() == options_page.page(), "python -m tests.options_page writes it again"
    assert set(TARGETS) <= set(spans(section("docs/commands.md", "reshard and convert").replace("[", "")))


@each_page
def test_every_documented_option_exists(page):
    of_any = {flag for name in COMMANDS for flag in manual.flags_of(name)} | {"--help", "--version"}
    for span in (span for span in spans(PAGES[page]) if not re.match(r"scripts/|python|pip|pytest|cp |rsync", span)):
        first = span.split()[0]
        known = manual.flags_of(first) if first in COMMANDS else of_any | OF_OTHER_PROGRAMS
        assert set(re.findall(r"(?<![\w-])--[\w-]+", span)) <= known, span


@pytest.mark.parametrize("name", surface.WRITERS)
def test_the_documented_settings_are_the_writers(name, examples):
    page = PAGES[f"docs/formats/{name}.md"]
    taken = {key for line in surface.WRITERS[name] for key in surface.set_keys(line)}
    listed = {key for row in table_rows(page, "`--set`(?: key)?") for key in spans(row[0])}
    listed |= set(re.findall(r"--set (\w+)", page))
    assert listed - taken == set()
    assert taken - listed - set(spans(page)) - {"mtp"} == set()  # that one is described with the families


@pytest.mark.parametrize("heading", JSON_SECTIONS)
def test_the_documented_json_is_what_is_printed(heading, printed):
    def keys(*kinds):
        return {key for kind in kinds for path in printed[kind] for key in path.split(".")} - {"", "*"}

    text, own = section("docs/json.md", heading), keys(*JSON_SECTIONS[heading])
    # These are described once, and other sections point there.
    shared = {"path", "format", "dialect", "version", "step", "files", "bytes", "topology"}
    shared |= {
        key
        for path in printed["verify"]
        if path.startswith((".topology.", ".findings."))
        for key in path.split(".")[2:]
    }
    described = set(spans(text))
    assert own - described - shared == set()
    assert shared <= set(spans(section("docs/json.md", "inspect") + section("docs/json.md", "verify")))

    rows = table_rows(text, "JSON|Fields") or [row[2:] for row in table_rows(text, "Command")]
    values = {*(part.value for part in ckpttool.Part), "missing", "added", "reshaped", "values", "dtype"}
    assert rows
    assert {span for row in rows for span in spans("".join(row))} - own - values - set(COMMANDS) == set()


def test_the_documented_error_object_is_what_is_printed(printed):
    (shown,) = (span for span in spans(PAGES["docs/json.md"]) if span.startswith('{"ok"'))
    assert set(re.findall(r'"(\w+)"', shown)) == {path.split(".")[1] for path in printed["error"]}


def test_the_documented_exit_codes_are_those_of_the_errors():
    rows = table_rows(PAGES["docs/api.md"], "Error")
    documented = {spans(name)[0]: int(code) for name, code, _ in rows}
    public = [error for error in ckpttool.CkpttoolError.__subclasses__() if not error.__name__.startswith("_")]
    assert documented == {error.__name__: error.exit_code for error in public}
    general = {code.strip() for row in table_rows(PAGES["docs/commands.md"], "Exit") for code in row[0].split(",")}
    assert set(re.findall(r"^exit: (\d+)", surface.PINNED.read_text(), re.MULTILINE)) <= general


def test_the_documented_states_and_metrics_are_the_real_ones(examples):
    page = PAGES["docs/runs.md"]
    assert [spans(row[0])[0] for row in table_rows(page, "State")] == [state.value for state in ckpttool.SaveState]
    assert {name for row in table_rows(page, "Metric.*?") for name in spans(row[0])} == set(surface.metrics())


def test_the_documented_variables_are_the_real_ones():
    documented, read = (set(re.findall(r"\bCKPTTOOL_[A-Z_]+", text)) for text in ("".join(PAGES.values()), SOURCE))
    assert documented - {"CKPTTOOL_ORACLES"} == read  # that one is the tests'


def test_the_documented_manifest_is_what_is_written(examples):
    shown = json.loads(blocks(PAGES["docs/seal.md"], "json")[0])
    written = json.loads((examples / ckpttool.verify("dcp", seal=True).seal_written).read_text())
    assert (list(shown), shown["version"]) == (list(written), written["version"])
    assert list(shown["files"]["__0_0.distcp"]) == list(written["files"]["__0_0.distcp"])


def test_every_finding_code_is_documented():
    rows = re.findall(r"^\| (\w+) \| `([\w-]+)` \| (\w+) \|", PAGES["docs/findings.md"], re.MULTILINE)
    assert sorted(rows) == sorted((code.check.value, code.value, code.status.value) for code in Code)


def test_every_sign_is_documented():
    assert [spans(row[0])[0] for row in table_rows(PAGES["docs/diagnose.md"], "Code")] == [sign.value for sign in Sign]


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\((docs/[\w/-]+\.md)", PAGES["README.md"])) == PAGES.keys() - {"README.md"}


@each_page
def test_links_and_paths_lead_somewhere(page):
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", PAGES[page])):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        assert page == "README.md" or ROOT / "docs" in target.resolve().parents, f"the site lacks {path}"
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
    layers = "|".join(folder.name for folder in (ROOT / "ckpttool").iterdir() if folder.is_dir())
    for span in spans(PAGES[page]):
        if re.fullmatch(rf"(tests|fixtures|{layers})/[\w./-]*", span):
            assert (ROOT / span).exists() or (ROOT / "ckpttool" / span).exists(), span


def test_options_that_messages_recommend_exist(examples):
    flags = {flag for name in COMMANDS for flag in manual.flags_of(name)}
    keys = {key for lines in surface.WRITERS.values() for line in lines for key in surface.set_keys(line)}
    assert set(re.findall(r"--set ([a-z_]+)=", SOURCE)) - keys == set()
    assert set(re.findall(r"(?:add|use|give|with|needs) (--[\w-]+)", SOURCE)) - flags - OF_OTHER_PROGRAMS == set()
