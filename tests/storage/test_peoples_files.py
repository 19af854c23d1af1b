"""Files, paths and options as people really have them give what clean ones give, or a message that names the cause."""

import json
import os
import re
import subprocess
import sys

import pytest
import yaml

import ckpttool
from ckpttool.core.durations import seconds
from ckpttool.core.units import byte_count
from ckpttool.formats.megatron.layout.settings import merged_settings
from tests import damage
from tests.corpus import case, snapshot, writable_copy
from tests.operations.runs.folders import DEEPSPEED, MEGATRON, NANOTRON, TITAN, TRAINER, Framework, each

VERL = Framework("fsdp_ranks/torch-2.6-fsdp1-dp2", "global_step_3", "global_step_{}", MEGATRON.pointer)
TRAINING = [
    "dcp/accelerate-dp2",
    "deepspeed/hf_trainer_zero3_dp2",
    "fsdp_ranks/torch-2.6-fsdp1-dp2",
    "megatron/v021-llama-single-torch-adam",
    "nanotron/v12-tp1",
]
EXPORTS = ["hf/llama-sharded", "peft/lora-adapter", "dcp/torch-save-zip"]
every_format = pytest.mark.parametrize("name", TRAINING + EXPORTS)
POINTERS = ("latest", "latest.txt", MEGATRON.pointer)


def rewritten(name, source, out):
    """Into its own format, which carries the side files along."""
    if name in TRAINING:
        ckpttool.reshard(source, out, dp=1)
    else:
        ckpttool.convert(source, out, name.partition("/")[0], weights_only=True)
    return snapshot(out)


def judged(path, **options):
    report = ckpttool.verify(path, **options)
    codes = [finding.code for finding in report.findings]
    return report.format, report.step, report.topology, report.files, report.checks, codes


RETYPED = {
    "bom-crlf": lambda text: b"\xef\xbb\xbf" + (text + "\n").replace("\n", "\r\n").encode(),
    "spaces": lambda text: ("\n" + text.replace("\n", "  \n") + " \t\n\n").encode(),
}


UTF16 = {
    "utf-16-le": lambda text: f"\ufeff{text}\r\n".encode("utf-16-le"),
    "utf-16-be": lambda text: f"\ufeff{text}\r\n".encode("utf-16-be"),
}


@every_format
def test_text_with_a_bom_crlf_or_stray_spaces(name, tmp_path):
    root = case(name).copy(tmp_path)
    clean = judged(root, quick=True)
    texts = {p: p.read_text() for p in root.rglob("*") if p.suffix in (".json", ".yaml") or p.name in POINTERS}
    for how, retyped in (UTF16 | RETYPED).items():
        for path, text in texts.items():
            if path.name not in POINTERS or how in RETYPED:
                damage.rewrite(path, retyped(text))
        assert judged(root, quick=True) == clean, how
    rewritten(name, root, tmp_path / "out")
    assert ckpttool.verify(tmp_path / "out").ok


@each(DEEPSPEED, MEGATRON, NANOTRON, VERL)
def test_a_retyped_pointer_is_followed_and_protects(framework, tmp_path):
    folder, saves = framework.run(tmp_path, 3, 4)
    for retyped in RETYPED.values():
        (folder / framework.pointer).write_bytes(retyped(" " + framework.text.format(3)))
        assert ckpttool.inspect(folder).path == str(saves[3])
    assert [save.action.value for save in ckpttool.prune(folder, 1).saves] == ["keep", "keep"]

    (folder / framework.pointer).write_bytes(framework.text.format(3).encode("utf-16"))
    for command in (ckpttool.verify, lambda run: ckpttool.prune(run, 1)):
        with pytest.raises(ckpttool.UnsupportedError, match=f"{framework.pointer} is not UTF-8 text; save it as UTF-8"):
            command(folder)
    assert saves[3].exists()


@pytest.mark.parametrize(
    ("name", "file", "text"),
    [("hf/llama-sharded", "config.json", '{"note": "für uns", '), ("nanotron/v12-tp1", "config.yaml", "# für uns\n")],
)
def test_another_encoding_is_no_damage_and_a_cut_or_overwritten_file_is(name, file, text, tmp_path, run):
    root = case(name).copy(tmp_path)
    edited = text + (root / file).read_text().removeprefix("{")
    damage.rewrite(root / file, edited.encode("cp1252"))
    result = run("verify", root)
    assert result.exit_code == 2
    assert f"{file} is not UTF-8 text; save it as UTF-8" in result.stderr
    for broken in (edited.encode()[: edited.index("ü") + 1], bytes(range(255, 0, -1))):
        damage.rewrite(root / file, broken)
        assert run("verify", root).exit_code == 1


def test_hand_edited_yaml(tmp_path):
    source, root = case("nanotron/v12-tp1").checkpoint, case("nanotron/v12-tp1").copy(tmp_path)
    text = "---\n# für den großen Lauf\n" + (root / "config.yaml").read_text()
    for old, new in {
        "learning_rate: 0.02": "learning_rate: 2e-2  # peak",
        "min_decay_lr: 0.002": "min_decay_lr: 2E-3",
        "adam_eps: 1.0e-08": "adam_eps: 1e-8",
        "train_steps: 20": "train_steps: 2e1",
        "  step: 4": "  step: '4'",
        "micro_batch_size: 2": 'micro_batch_size: "2"',
        "torch_adam_is_fused: true": "torch_adam_is_fused: yes",
        "profiler: null": "profiler:",
        "  dp: 1": "  dp: &one 1",
        "  pp: 1": "  pp: *one",
    }.items():
        assert old in text
        text = text.replace(old, new)
    (root / "config.yaml").write_text(text, "utf-8")
    assert judged(root) == judged(source)
    for to in ("nanotron", "megatron"):
        ckpttool.convert(root, tmp_path / to, to, allow_loss="all")
        ckpttool.convert(source, tmp_path / "clean", to, allow_loss="all", force=True)
        assert snapshot(tmp_path / to) == snapshot(tmp_path / "clean")

    (root / "config.yaml").write_text(text.replace("run: tiny", "run: 1e5"), "utf-8")
    ckpttool.reshard(root, tmp_path / "named")
    assert yaml.safe_load((tmp_path / "named/config.yaml").read_text())["general"]["run"] == "1e5"
    (root / "config.yaml").write_text(text.replace("  seed", "\tseed"), "utf-8")
    assert re.search(r"config.yaml: is not valid YAML.* line 12", str(ckpttool.verify(root).findings[0]))


def test_megatron_s_yaml_with_a_number_typed_as_text():
    config = yaml.safe_load("model: {layernorm_epsilon: 1e-5, rotary_base: 5e5, normalization: RMSNorm}")
    settings = merged_settings({}, config)
    assert [settings[name] for name in ("norm_epsilon", "rotary_base", "normalization")] == [1e-5, 500000, "RMSNorm"]


@pytest.mark.parametrize("tag", ["best so far", "époque [2]*", "v1.2-final", "2024-01-05T10:00", os.fsdecode(b"\xe9")])
def test_free_text_tags(tag, tmp_path, run):
    folder = tmp_path / "run"
    for name in ("global_step1", tag):
        DEEPSPEED.save(folder, 0, name)
    assert ckpttool.latest(folder, set_pointer=True).path == str(folder / tag)
    assert (folder / "latest").read_bytes() == os.fsencode(tag)
    assert judged(folder, quick=True) == judged(case(DEEPSPEED.source).checkpoint, quick=True)
    assert run("reshard", folder, tmp_path / "out", "--dp", 1).exit_code == 0
    assert ckpttool.verify(tmp_path / "out").path == str(tmp_path / "out" / tag)
    assert run("prune", folder, "--keep", 1, "--yes").exit_code == 0
    assert (folder / tag).exists()


@every_format
def test_a_renamed_folder_and_odd_paths(name, tmp_path, run, monkeypatch):
    source = ckpttool.inspect(case(name).checkpoint).path
    source = source if os.path.isdir(source) else os.path.dirname(source)
    odd = os.fsdecode("my [run] *?{a,b} $x é 模型 ".encode() + b"\xff")
    (home := tmp_path / "#%20 'q'").mkdir()
    root, clean = writable_copy(source, home / odd), judged(source, quick=True)
    monkeypatch.chdir(home)
    for typed in (root, f"{odd}/", f"./{odd}//.", f"{odd}/../{odd}", f"file://{root}"):
        assert judged(typed, quick=True) == clean, typed
    assert rewritten(name, f"{odd}/", home / f"{odd} out") == rewritten(name, source, tmp_path / "clean")
    monkeypatch.chdir(root)
    for words in (["verify", ".", "--seal"], ["inspect", "."], ["diff", ".", source], ["latest", "./", "--quick"]):
        assert run(*words).exit_code == 0, words
    assert run("convert", ".", f"../{'é' * 120}/", "--to", "safetensors", "--json").exit_code == 0
    assert ckpttool.verify(home / ("é" * 120)).ok


@each(DEEPSPEED, MEGATRON, NANOTRON, VERL, TITAN)
@pytest.mark.parametrize("name", ["81734", "llama_iter5 [b]"])
def test_a_run_folder_with_the_name_of_a_step(framework, name, tmp_path, run):
    folder = framework.run(tmp_path, 3)[0].rename(tmp_path / name)
    assert ckpttool.latest(f"{folder}/", quick=True, set_pointer=True).path == str(folder / framework.name.format(3))


@each(DEEPSPEED, MEGATRON, NANOTRON)
def test_a_pointer_to_a_step_that_was_renamed(framework, tmp_path, run):
    folder, saves = framework.run(tmp_path, 3)
    saves[3].rename(folder / "good one")
    assert f"names {saves[3].name}, which is not there" in run("verify", folder).stdout


@pytest.mark.slow
@pytest.mark.parametrize("utf8", ["0", "1"])
def test_the_c_locale(utf8, tmp_path):
    folder = tmp_path / "läufe"
    DEEPSPEED.save(folder, 0, "größte")
    (folder / "latest").write_text("größte", "utf-8")
    script = """import sys; from ckpttool.cli import cli
_, run, out = sys.argv
for words in (["verify", run, "--seal"], ["inspect", run], ["reshard", run, out], ["verify", out], ["latest", out]):
    assert not cli(words, standalone_mode=False)"""
    environment = os.environ | {"LC_ALL": "C", "LANG": "C", "PYTHONUTF8": utf8, "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run([sys.executable, "-c", script, folder, tmp_path / "é"], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith(os.fsencode(tmp_path / "é/größte") + b"\n")
    assert ckpttool.verify(folder).findings == ()


def littered(root):
    for folder in [root, *(path for path in root.rglob("*") if path.is_dir())]:
        names = [path.name for path in folder.iterdir()]
        for name in names:
            (folder / f"._{name}").write_bytes(b"\0\5\x16\7")
            (folder / f".{name.lstrip('.')}.Xq3zK9").write_bytes(b"PK")
        for name in (".DS_Store", ".nfs00000000a1b2", ".nfs.20051234.ab", "Thumbs.db"):
            (folder / name).write_bytes(b"\0")
        for inner in (".~tmp~", ".rsync-partial", "__MACOSX"):
            (folder / inner).mkdir()
            for name in names:
                (folder / inner / name).write_bytes(b"half")
    return root


@every_format
def test_litter_is_not_judged_sealed_or_copied(name, tmp_path):
    source, root = case(name).checkpoint, case(name).copy(tmp_path / "a")
    seal = ckpttool.verify(root, seal=True).seal_written
    with open(seal, "rb") as file:
        sealed, clean = file.read(), judged(root)
    assert judged(littered(root)) == clean
    os.unlink(seal)
    with open(ckpttool.verify(root, seal=True).seal_written, "rb") as file:
        assert file.read() == sealed
    assert rewritten(name, root, tmp_path / "out") == rewritten(name, source, tmp_path / "clean")


@each(DEEPSPEED, MEGATRON, NANOTRON, TITAN, TRAINER)
def test_litter_in_a_run(framework, tmp_path):
    folder, saves = framework.run(tmp_path, 2, 3)
    littered(folder)
    framework.save(folder / ".rsync-partial", 9)
    assert ckpttool.latest(folder, quick=True).path == ckpttool.inspect(folder).path == str(saves[3])
    report = ckpttool.prune(folder, 1, yes=True)
    assert ([save.action.value for save in report.saves], report.others) == (["remove", "keep"], ())


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"4d" * 32 + b"\nsize 12345\n"
PAGE = b"\xef\xbb\xbf\n<!DOCTYPE html>\n<html><body>Sign in</body></html>\n" + b"<p>" * 100_000


@pytest.mark.slow
@pytest.mark.parametrize("name", [*TRAINING, *EXPORTS, "dcp/zstd-dp2", "megatron/v021-mixtral-legacy-ep2"])
def test_a_placeholder_for_each_kind_of_file(name, tmp_path, run):
    root = case(name).copy(tmp_path)
    kinds = {
        re.sub(r"\d+|model_\w+(?=\.safe)", "", path.name): path for path in sorted(root.rglob("*")) if path.is_file()
    }
    for path in kinds.values():
        whole = path.read_bytes()
        for content, cause in ((LFS, "Git LFS pointer"), (PAGE, "web page")):
            damage.rewrite(path, content)
            result = run("verify", root)
            assert re.search(rf"{re.escape(path.name)}.*: is a {cause}", result.stdout), result.output
            assert result.exit_code == (path.name != "generation_config.json" or name in EXPORTS)
        damage.rewrite(path, whole)


@pytest.mark.parametrize("suffix", ["safetensors", "pt", "h5"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [(LFS, "Git LFS"), (PAGE, "web page"), (b"Entry not found", "download")],
    ids=["lfs", "page", "error"],
)
def test_a_placeholder_stops_every_command(suffix, content, cause, tmp_path, run):
    (path := tmp_path / f"model.{suffix}").write_bytes(content)
    for words in (["verify"], ["inspect"], ["diff", path], ["convert", tmp_path / "out", "--to", "hdf5"]):
        result = run(words[0], path, *words[1:])
        assert (result.exit_code, cause in result.output) == (1, True)


def test_a_placeholder_for_a_tokenizer_is_named(tmp_path, run):
    root = case("hf/qwen3").copy(tmp_path)
    (root / "tokenizer.model").write_bytes(LFS)
    for words in (["verify", root], ["convert", root, tmp_path / "out", "--to", "hf"]):
        result = run(*words)
        assert (result.exit_code, result.stdout.count("tokenizer.model: is a Git LFS pointer")) == (0, 1)


@pytest.mark.parametrize("name", ["dcp/lightning-dp2", "dcp/torchtitan-0.4-dp2", "megatron/v016-tied-tp2-dp2"])
def test_an_index_lost_to_cp(name, tmp_path, run):
    subprocess.run(
        ["sh", "-c", 'cp -r "$0"/* "$1"', ckpttool.inspect(case(name).checkpoint).path, tmp_path], check=True
    )
    for words in (["verify"], ["inspect"], ["latest"], ["reshard", f"{tmp_path}-out"]):
        result = run(words[0], tmp_path, *words[1:])
        assert (result.exit_code, "`cp dir/*` left the dotfile behind" in result.output) == (1, True)


def test_formats_types_and_sizes_as_typed(tmp_path, run):
    def converted(to, dtype, memory):
        words = ["--to", to, "--dtype", dtype, "--max-memory", memory, "--force", "--json"]
        report = json.loads(run("convert", case("hf/qwen3").checkpoint, tmp_path / "out", *words).stdout)
        return report, snapshot(tmp_path / "out")

    (usual, files), spellings = converted("hf", "bfloat16", "16GiB"), ["HF bf16 16G", "huggingface BF16 16g"]
    for words in [
        *map(str.split, spellings),
        ["Hugging Face", "torch.bfloat16", "16 GiB"],
        ["hugging-face", "bf16", "16Gi"],
    ]:
        report, written = converted(*words)
        assert (report | {"free_bytes": 0}, written) == (usual | {"free_bytes": 0}, files)
    for option, cause in {"--to": "use one of", "--dtype": "bf16, fp16", "--max-memory": "such as 512M"}.items():
        result = run("convert", case("hf/qwen3").checkpoint, tmp_path / "x", "--to", "hf", option, "1e999")
        assert (result.exit_code, cause in result.stderr) == (2, True)


def test_quantities_as_typed(run):
    assert {byte_count(text) for text in ("16G", "16GiB", "16 gib", "16384M", ".015625T")} == {16 << 30}
    assert byte_count("16GB") == byte_count("16e9") == 16 * 10**9
    typed = ("90m", "1.5h", "1h30m", "1h 30min", "1.5 Hours", "5400s", "1:30:00", "0-01:30:00")
    assert {seconds(text, "--mtbf") for text in typed} == {5400}
    assert len({run("interval", "--mtbf", text, "--pause", "1m", "--json").stdout for text in typed[:2]}) == 1
    for ambiguous in ("90", "1:30", "1,5h"):
        result = run("interval", "--mtbf", ambiguous, "--pause", "1m")
        assert (result.exit_code, "such as 90s" in result.stderr) == (2, True)
