"""Adapters: read, extracted and merged. `conformance/test_lora.py` has peft and transformers judge the results."""

import json
import re
import shlex

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import ckpttool
from ckpttool.core.arrays.boxes import Box
from ckpttool.core.arrays.generated import product
from ckpttool.core.arrays.lazy import constant
from ckpttool.engine.fetch import fetch
from ckpttool.transforms.dora import with_norms
from tests import damage
from tests.checks.test_faults import DAMAGES, Subject, assert_fails_naming
from tests.corpus import ROOT, case, differing, each, exported, healthy_cases, raw_tensors, snapshot, writable_copy

CASES = healthy_cases("peft")
PLAIN, PATTERNS, ZERO = (case(f"peft/lora-{name}") for name in ("adapter", "adapter-patterns", "zero3-trainer-dp2"))
WEIGHTS, CONFIG, PREFIX = "adapter_model.safetensors", "adapter_config.json", "base_model.model."
Q = "model.layers.0.self_attn.q_proj"


def truth(source, role):
    tensors = load_file(source.folder / "truth.safetensors")
    return {key.partition("/")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{role}/")}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def merge(checkpoint, base, out, **options):
    ckpttool.convert(checkpoint, out, "hf", merge_lora=True, base=base, **options)
    assert ckpttool.verify(out).findings == ()
    return load_file(out / "model.safetensors")


def as_dcp(tensors, folder):
    dcp.save({"model": tensors}, checkpoint_id=folder, no_dist=True)
    return folder


@each(CASES)
def test_reads_as_its_truth(case, tmp_path):
    for quick in (False, True):
        assert ckpttool.verify(case.checkpoint, quick=quick).findings == ()
    assert ckpttool.inspect(case.checkpoint).resume[ckpttool.Part.OPTIMIZER] is (case == ZERO)
    held = re.compile(r"lora_|modules_to_save|embed_tokens\.base_layer")
    expected = {key: tensor for key, tensor in case.truth().items() if held.search(key)}
    if case != ZERO:
        expected = {re.sub(r"(\.modules_to_save)?\.default", "", key): tensor for key, tensor in expected.items()}
    assert differing(exported(case.checkpoint, tmp_path), expected) == []


@each(CASES)
def test_the_extracted_adapter_is_the_one_that_peft_saved(case, tmp_path):
    ckpttool.convert(case.checkpoint, tmp_path / "out", "peft")
    assert differing(raw_tensors(tmp_path / "out" / WEIGHTS), raw_tensors(case.checkpoint / WEIGHTS)) == []
    assert json.loads((tmp_path / "out" / CONFIG).read_text()) == json.loads((case.checkpoint / CONFIG).read_text())
    assert ckpttool.verify(tmp_path / "out").findings == ()


@each(CASES)
def test_the_merge_is_pefts(case, tmp_path):
    ckpttool.convert(case.checkpoint, tmp_path / "adapter", "peft")  # the truth is not from the masters
    base, expected = load_file(case.folder / "base/model.safetensors"), truth(case, "merged")
    wide = merge(tmp_path / "adapter", case.folder / "base", tmp_path / "wide", dtype="fp32")
    torch.testing.assert_close(wide, {name: expected[name] for name in base}, rtol=0, atol=1e-6)
    usual = merge(case.checkpoint, case.folder / "base", tmp_path / "usual")
    torch.testing.assert_close(usual, {name: wide[name].to(base[name].dtype) for name in base}, rtol=0, atol=0)
    merge(case.checkpoint, case.folder / "base", tmp_path / "torch", device="torch:cpu")
    assert snapshot(tmp_path / "torch") == snapshot(tmp_path / "usual")


def test_a_wider_type_comes_from_the_masters(tmp_path):
    masters = {name.replace(".default", ""): tensor for name, tensor in truth(ZERO, "master").items()}
    ckpttool.convert(ZERO.checkpoint / "global_step3", tmp_path / "adapter", "peft", dtype="fp32")
    torch.testing.assert_close(load_file(tmp_path / "adapter" / WEIGHTS), masters, rtol=0, atol=0)
    sources = {"run": ZERO.checkpoint, "extracted": tmp_path / "adapter"}
    merges = [merge(path, ZERO.folder / "base", tmp_path / name, dtype="fp32") for name, path in sources.items()]
    torch.testing.assert_close(*merges, rtol=0, atol=0)


def test_a_merge_goes_on_to_other_formats(tmp_path):
    merge(PATTERNS.checkpoint, PATTERNS.folder / "base", tmp_path / "hf")
    for to in ("megatron", "safetensors"):
        ckpttool.convert(PATTERNS.checkpoint, tmp_path / to, to, merge_lora=True, base=PATTERNS.folder / "base")
        assert ckpttool.diff(tmp_path / "hf", tmp_path / to, only="model").equal


def test_a_product_has_the_same_bits_for_any_box():
    rng = np.random.default_rng(0)
    left, right = rng.standard_normal((70, 40), np.float32), rng.standard_normal((40, 9000), np.float32)
    array = product(constant(left), constant(right))
    whole = fetch(array)
    np.testing.assert_allclose(whole, left.astype(np.float64) @ right, atol=1e-4)
    for box in (Box((3, 0), (1, 9000)), Box((15, 6000), (40, 1000)), Box((69, 8999), (1, 1))):
        assert np.array_equal(fetch(array, box), whole[box.slices])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_adapter_inside_dcp(tmp_path):
    wrapped = {name.replace("layers.0.", "layers.0._orig_mod."): t for name, t in truth(PATTERNS, "model").items()}
    run = as_dcp(wrapped, tmp_path / "run")
    with pytest.raises(ckpttool.UsageError, match="--set lora_alpha"):
        ckpttool.convert(run, tmp_path / "out", "peft")
    with pytest.raises(ckpttool.UsageError, match="another adapter's"):
        ckpttool.convert(run, tmp_path / "out", "peft", config=PLAIN.checkpoint / CONFIG)
    ckpttool.convert(run, tmp_path / "out", "peft", settings={"lora_alpha": 6})
    assert differing(raw_tensors(tmp_path / "out" / WEIGHTS), raw_tensors(PATTERNS.checkpoint / WEIGHTS)) == []
    assert ckpttool.verify(tmp_path / "out").findings == ()
    got = merge(run, PATTERNS.folder / "base", tmp_path / "merged", config=PATTERNS.checkpoint / CONFIG)
    torch.testing.assert_close(got, truth(PATTERNS, "merged"), rtol=0, atol=1e-6)


@pytest.mark.parametrize("of_columns", [False, True])
def test_doras_norms_have_the_same_bits_for_any_box(of_columns):
    rng = np.random.default_rng(0)
    matrix, axis = rng.standard_normal((70, 9000), np.float32), int(not of_columns)
    norms = rng.random(matrix.shape[1 - axis], np.float32)
    array = with_norms(constant(matrix), constant(norms), of_columns)
    whole = fetch(array)
    unit = matrix / np.linalg.norm(matrix.astype(np.float64), axis=axis, keepdims=True)
    np.testing.assert_allclose(whole, unit * np.expand_dims(norms, axis), rtol=1e-6)
    for box in (Box((3, 0), (1, 9000)), Box((15, 6000), (40, 1000)), Box((69, 8999), (1, 1))):
        assert np.array_equal(fetch(array, box), whole[box.slices])


@pytest.mark.parametrize(("use_dora", "size"), [(True, None), (False, 16), (True, 5)])
def test_magnitudes_that_do_not_go_with_the_config_fail(use_dora, size, tmp_path):
    root = PLAIN.copy(tmp_path)
    edit_json(root / CONFIG, use_dora=use_dora)
    added = {f"{PREFIX}{Q}.lora_magnitude_vector": torch.ones(size)} if size else {}
    save_file(load_file(root / WEIGHTS) | added, root / WEIGHTS)
    assert any(f.failed and f.code == "layout-mismatch" and "DoRA" in f.message for f in ckpttool.verify(root).findings)


@pytest.mark.parametrize("revision", [None, "v2", "a" * 40])
def test_the_base_that_the_adapter_names_is_found_in_the_cache(revision, tmp_path, monkeypatch):
    for variable in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    adapter, repository = PLAIN.copy(tmp_path), tmp_path / "hub/models--some--llama"
    edit_json(adapter / CONFIG, base_model_name_or_path="some/llama", revision=revision)
    (cached := repository / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / ("v2" if revision else "main")).write_text(cached.name)
    (cached / "config.json").symlink_to(PLAIN.folder / "base/config.json")
    with pytest.raises(ckpttool.UsageError, match=r"lacks its weights.*nothing is downloaded"):
        merge(adapter, None, tmp_path / "out")
    (cached / "model.safetensors").symlink_to(PLAIN.folder / "base/model.safetensors")
    report = ckpttool.convert(adapter, tmp_path / "out", "hf", merge_lora=True)
    assert f"the base is {cached}, which the adapter names" in report.assumptions
    expected = merge(adapter, PLAIN.folder / "base", tmp_path / "given")
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), expected, rtol=0, atol=0)


def test_one_of_several_adapters_must_be_chosen(tmp_path):
    tensors = truth(PLAIN, "model")
    tensors |= {name.replace("default", "other"): t * 2 for name, t in tensors.items() if "default" in name}
    save_file(tensors, run := tmp_path / "run.safetensors")
    with pytest.raises(ckpttool.UsageError, match="default, other; choose one"):
        ckpttool.convert(run, tmp_path / "out", "peft", settings={"lora_alpha": 6})
    ckpttool.convert(run, tmp_path / "out", "peft", settings={"lora_alpha": 6, "adapter": "other"})
    expected = {name: tensor * 2 for name, tensor in load_file(PLAIN.checkpoint / WEIGHTS).items()}
    torch.testing.assert_close(load_file(tmp_path / "out" / WEIGHTS), expected, rtol=0, atol=0)


@pytest.mark.parametrize("form", ["no bytes", "no tensors", "no elements"])
def test_an_empty_adapter_file_fails_and_its_command_rescues_it(form, tmp_path, run, monkeypatch):
    root = ZERO.copy(tmp_path)
    save_file({n: torch.empty(0) for n in load_file(root / WEIGHTS) if form == "no elements"}, root / WEIGHTS)
    if form == "no bytes":
        (root / WEIGHTS).write_bytes(b"")
    (finding,) = ckpttool.verify(root, quick=True).findings
    assert (finding.code, finding.failed, finding.file) == ("adapter-empty", True, str(root / WEIGHTS))
    monkeypatch.chdir(tmp_path)
    assert run(*shlex.split(finding.message.split("`")[1])[1:]).exit_code == 0
    assert differing(raw_tensors(tmp_path / "OUT" / WEIGHTS), raw_tensors(ZERO.checkpoint / WEIGHTS)) == []

    alone = PLAIN.copy(tmp_path / "alone")
    (alone / WEIGHTS).write_bytes((root / WEIGHTS).read_bytes())
    assert [finding.code for finding in ckpttool.verify(alone).findings] == ["adapter-empty"]
    with pytest.raises(ckpttool.DamagedError, match="--to peft"):
        ckpttool.convert(alone, tmp_path / "out", "peft")


@pytest.mark.parametrize("head_is_stored", [False, True])
def test_an_adapter_on_a_tied_embedding_unties_it(head_is_stored, tmp_path):
    base, adapter = writable_copy(PATTERNS.folder / "base", tmp_path / "base"), PATTERNS.copy(tmp_path)
    weights, saved = load_file(base / "model.safetensors"), load_file(adapter / WEIGHTS)
    embedding = weights["model.embed_tokens.weight"].clone()
    del weights["lm_head.weight"], saved[f"{PREFIX}lm_head.weight"]
    save_file(weights | ({"lm_head.weight": embedding} if head_is_stored else {}), base / "model.safetensors")
    save_file(saved, adapter / WEIGHTS)
    edit_json(base / "config.json", tie_word_embeddings=True)
    expected = truth(PATTERNS, "merged") | {"lm_head.weight": embedding}
    torch.testing.assert_close(merge(adapter, base, tmp_path / "out"), expected, rtol=0, atol=1e-6)
    assert json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"] is False


def test_a_resized_vocabulary_in_an_unknown_family(tmp_path):
    base, adapter = writable_copy(PLAIN.folder / "base", tmp_path / "base"), PLAIN.copy(tmp_path)
    grown = {name: torch.randn(40, 16).bfloat16() for name in ("model.embed_tokens.weight", "lm_head.weight")}
    save_file(load_file(adapter / WEIGHTS) | {PREFIX + name: t for name, t in grown.items()}, adapter / WEIGHTS)
    edit_json(base / "config.json", model_type="gemma")
    got = merge(adapter, base, tmp_path / "out")
    assert all(torch.equal(got[name], tensor) for name, tensor in grown.items())
    assert json.loads((tmp_path / "out/config.json").read_text())["vocab_size"] == 40


@pytest.mark.parametrize(
    ("config", "added", "cause"),
    [
        ({"use_qalora": True}, None, "QA-LoRA"),
        ({}, f"{PREFIX}{Q}.lora_B.bias", "lora_B.bias"),
        ({"peft_type": "IA3"}, None, "IA3"),
        ({"init_lora_weights": "pissa"}, None, "pissa"),
        ({}, f"{PREFIX}score.weight", "has no score.weight"),
        ({}, f"{PREFIX}model.norm.weight", "another model"),
    ],
)
def test_what_is_not_merged_is_refused_by_name(config, added, cause, tmp_path, run):
    root = PLAIN.copy(tmp_path)
    edit_json(root / CONFIG, **config)
    save_file(load_file(root / WEIGHTS) | ({added: torch.ones(5)} if added else {}), root / WEIGHTS)
    assert ckpttool.verify(root).ok
    done = run("convert", root, tmp_path / "out", "--to", "hf", "--merge-lora", "--base", PLAIN.folder / "base")
    assert done.exit_code == 2 and cause in done.output and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (ZERO, {"to": "hf"}, "--to peft.*--merge-lora"),
        (PLAIN, {"to": "megatron"}, "--to peft.*--merge-lora"),
        (PLAIN, {"to": "hf", "merge_lora": True}, "base, is no local folder.*--base PATH"),
        (PLAIN, {"to": "hf", "base": PLAIN.folder / "base"}, "go together"),
        (PLAIN, {"to": "peft", "merge_lora": True, "base": PLAIN.folder / "base"}, "choose one"),
        (PLAIN, {"to": "hf", "merge_lora": True, "base": "no-such/model"}, "nothing is downloaded"),
        (PLAIN, {"to": "hf", "merge_lora": True, "base": case("hf/llama-sharded").checkpoint}, "another model"),
        (case("hf/gpt2"), {"to": "peft"}, "no LoRA adapter"),
    ],
)
def test_a_request_that_settles_nothing_is_refused(source, options, cause, tmp_path):
    with pytest.raises(ckpttool.UsageError, match=cause):
        ckpttool.convert(source.checkpoint, tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == []


def test_the_base_is_guarded_as_a_source_is(tmp_path):
    base = writable_copy(PLAIN.folder / "base", tmp_path / "base")
    with pytest.raises(ckpttool.UsageError, match="is the source"):
        merge(PLAIN.checkpoint, base, base, force=True)
    ckpttool.verify(base, seal=True)
    ckpttool.convert(base, zipped := tmp_path / "base.pt", "torch")
    for damaged in (base, zipped):
        spot = damage.spots(damaged, "model", "q_proj")[0]
        damage.flip(spot.path, spot.offset)
        with pytest.raises(ckpttool.DamagedError, match=spot.path.name):
            ckpttool.convert(PLAIN.checkpoint, tmp_path / "out", "torch", merge_lora=True, base=damaged)
        assert not (tmp_path / "out").exists()


SUBJECTS = {
    "Adapter": Subject(PLAIN.name, (WEIGHTS, WEIGHTS), WEIGHTS, (CONFIG,)),
    "ZeRO-3": Subject(ZERO.name, ("*rank_1_*optim*", "*rank_0_*optim*"), "*rank_0_*model*", ("*rank_1_*", "latest")),
}


def without_a_factor(root, subject):
    tensors = load_file(root / WEIGHTS)
    del tensors[f"{PREFIX}{Q}.lora_A.weight"]
    save_file(tensors, root / WEIGHTS)
    return [WEIGHTS]


def documented_matrix():
    rows = re.findall(
        r"^\| (.+) \| (yes|seal|-) \| (yes|seal|-) \|$", (ROOT / "docs/formats/lora.md").read_text(), re.M
    )
    assert rows
    return [(row[0], name, cell) for row in rows for name, cell in zip(SUBJECTS, row[1:], strict=True) if cell != "-"]


@pytest.mark.parametrize("sealed", [False, True])
@pytest.mark.parametrize(("fault", "name", "caught"), documented_matrix())
def test_faults(fault, name, caught, sealed, tmp_path):
    root = case(SUBJECTS[name].case).copy(tmp_path)
    if sealed:
        assert ckpttool.verify(root, seal=True).seal_written
    apply = without_a_factor if (fault, name) == ("missing chunk", "Adapter") else DAMAGES[fault]
    names = apply(root, SUBJECTS[name])
    if caught == "seal" and not sealed:
        assert ckpttool.verify(root).ok
        return
    # The weights of swapped ZeRO-3 files differ from the adapter file, which is the one named.
    assert_fails_naming(root, [] if fault == "swapped rank files" and not sealed else names)
    if sealed or fault != "NaN under a valid CRC":
        with pytest.raises(ckpttool.DamagedError):
            ckpttool.convert(root, tmp_path / "out", "safetensors")
