"""`.nemo` archives around Megatron's stores, which are rearranged from its own cases as NeMo lays them out."""

import gzip
import shutil
import tarfile

import pytest
import yaml

import ckpttool
from tests import damage
from tests.checks.test_faults import assert_fails_naming
from tests.corpus import case, differing
from tests.formats.megatron.files import load, rewrite_store, save, step_of
from tests.formats.megatron.test_nemo import SOURCE, as_hf, rearranged

ZARR, ONE_FILE = case("further/zarr/v012-tp2"), case("further/nemo/one-file").checkpoint / "model.nemo"
_SAME_WORDS = "num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels rotary_base"


def packed(folder):
    with tarfile.open(archive := folder.with_suffix(".nemo"), "w:") as tar:
        tar.add(folder, arcname=".")
    return archive


def as_nemo_1(source, tmp_path, **more):
    def weights_alone(content):
        kept = {f"model.{key}": v for key, v in content.items() if key.startswith(("decoder", "embedding", "output"))}
        content.clear()
        content.update(kept)

    run, top = source.copy(tmp_path), tmp_path / "model"
    step = step_of(run)
    args = load(step / "common.pt")["args"].fields
    if source is ZARR:
        weights_alone(folders := {path.name: path for path in step.iterdir() if path.is_dir()})
        for name, path in folders.items():
            path.rename(step / name)
        for path in [path for path in step.iterdir() if path.is_dir() and path.name not in folders]:
            shutil.rmtree(path)
    else:
        rewrite_store(run, weights_alone)
    save(step / "common.pt", {})
    top.mkdir()
    shutil.move(step, top / "model_weights")
    config = {name: args[name] for name in _SAME_WORDS.split() if name in args} | {
        "mcore_gpt": True,
        "encoder_seq_length": args["seq_length"],
        "layernorm_epsilon": args.get("layernorm_epsilon") or args["norm_epsilon"],
        "normalization": "rmsnorm",
        "activation": "fast-swiglu",
        "bias": False,
        "normalize_attention_scores": True,
        "attention_type": "multihead",
        "rotary_percentage": 1.0,
        "position_embedding_type": "rope",
        "share_embeddings_and_output_weights": not args["untie_embeddings_and_output_weights"],
        "tokenizer": {"library": "sentencepiece", "model": "nemo:tokenizer.model"},
    }
    (top / "model_config.yaml").write_text(yaml.safe_dump(config | more))
    return packed(top)


@pytest.mark.parametrize("layout", ["zarr", "torch_dist", "NeMo 2"])
def test_converts_as_the_original_does(layout, tmp_path):
    source = ZARR if layout == "zarr" else SOURCE
    archive = packed(rearranged("nemo", tmp_path)) if layout == "NeMo 2" else as_nemo_1(source, tmp_path)
    assert ckpttool.verify(archive).findings == ()
    expected = as_hf(source.checkpoint, tmp_path / "expected")
    config, weights = as_hf(archive, tmp_path / "got")
    free = dict.fromkeys(["max_position_embeddings", "vocab_size"])  # NeMo 1 leaves the vocabulary to its tokenizer
    assert config | free == expected[0] | free
    ckpttool.convert(archive, tmp_path / "cut", "hf", config=tmp_path / "expected")
    assert weights.keys() == expected[1].keys() and ckpttool.diff(tmp_path / "cut", tmp_path / "expected").equal


def test_an_unpacked_archive_is_the_same_model(tmp_path):
    archive = as_nemo_1(ZARR, tmp_path)
    assert differing(as_hf(tmp_path / "model", tmp_path / "a")[1], as_hf(archive, tmp_path / "b")[1]) == []


def test_the_rope_scaling_of_llama_3_1_needs_its_switch(tmp_path):
    for name, switch in {"on": True, "off": False}.items():
        archive = as_nemo_1(
            ZARR, tmp_path / name, scale_positional_embedding=switch, scale_factor=32, old_context_len=64
        )
        scaling = as_hf(archive, tmp_path / name / "out")[0].get("rope_scaling")
        assert (scaling or {}).get("factor") == (32 if switch else None)


def test_a_model_that_nemos_own_code_changes_is_not_taken_for_a_llama(tmp_path):
    archive = as_nemo_1(ZARR, tmp_path, apply_embedding_scaling=True)
    with pytest.raises(ckpttool.CkpttoolError, match="--config"):
        ckpttool.convert(archive, tmp_path / "out", "hf")


def test_damage_names_the_member(tmp_path):
    archive = as_nemo_1(SOURCE, tmp_path)
    spot = damage.spots(tmp_path / "model/model_weights", "model")[0]
    with tarfile.open(archive) as tar:
        damage.flip(archive, tar.getmember(f"./model_weights/{spot.path.name}").offset_data + spot.offset)
    assert_fails_naming(archive, [f"model.nemo/model_weights/{spot.path.name}", spot.key])


def test_an_archive_that_is_cut_between_two_members_fails(tmp_path):
    archive = as_nemo_1(ZARR, tmp_path)
    with tarfile.open(archive) as tar:
        damage.rewrite(archive, archive.read_bytes()[: tar.getmembers()[-1].offset])
    assert_fails_naming(archive, ["cut short"])


def test_it_is_not_taken_for_the_checkpoint_beside_it(tmp_path):
    shutil.copy(ONE_FILE, root := case("hf/qwen3").copy(tmp_path))
    assert [ckpttool.inspect(path).format for path in (root, root / "model.nemo")] == ["hf", "nemo"]


def test_a_compressed_archive_is_refused(tmp_path):
    (tmp_path / "old.nemo").write_bytes(gzip.compress(ONE_FILE.read_bytes()))
    with pytest.raises(ckpttool.UnsupportedError, match="gunzip"):
        ckpttool.verify(tmp_path / "old.nemo")
