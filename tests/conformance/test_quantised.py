"""transformers decodes FP8 and MXFP4 to the bits that we do, from its own files and from ours."""

import pytest
from safetensors.torch import load_file

import ckpttool
from tests.conformance.architectures import read_by_torch, require_same
from tests.judges import judge

# The relative error that three bits of mantissa leave, and that one bit does.
ERRORS = {"qwen3_moe": 0.04, "deepseek_v3": 0.04, "gpt_oss": 0.15}
each_type = pytest.mark.parametrize("name", ERRORS)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    judge("torch", "field/quantised.py", "save", out := tmp_path_factory.mktemp("quantised"))
    for name in ERRORS:
        like = out / name
        ckpttool.convert(like, out / f"{name}.plain", "hf", dtype="bf16")
        ckpttool.convert(like, out / f"{name}.job", "dcp", dtype="bf16")
        config = out / f"{name}.plain/config.json"
        ckpttool.convert(out / f"{name}.job", out / f"{name}.again", "hf", config=config, quantise_like=like)
        ckpttool.convert(out / f"{name}.tuned", out / f"{name}.new", "hf", quantise_like=like)
    folders = (out / f"{name}{end}" for name in ERRORS for end in ("", ".plain", ".again", ".new"))
    judge("torch", "field/quantised.py", "load", *folders)
    return out


@each_type
def test_dequantising_gives_transformers_bits(name, out):
    theirs = load_file(out / f"{name}.safetensors")
    require_same(load_file(out / f"{name}.plain.safetensors"), theirs)
    ours = read_by_torch(out / f"{name}.job")["model"]
    require_same({key: tensor.to(theirs[key].dtype) for key, tensor in ours.items()}, theirs)


@each_type
def test_quantising_again_gives_the_same_values(name, out):
    require_same(load_file(out / f"{name}.again.safetensors"), load_file(out / f"{name}.safetensors"))
    if name != "gpt_oss":  # MXFP4 can spell the same values in several ways
        assert ckpttool.diff(out / f"{name}.again", out / name, only="model").equal


@each_type
def test_a_tuned_model_is_stored_as_the_published_one_is(name, out):
    layouts = [load_file(out / f"{name}{end}/model.safetensors") for end in ("", ".new")]
    theirs, ours = ({key: (t.dtype, t.shape) for key, t in tensors.items()} for tensors in layouts)
    assert ours == theirs
    loaded = load_file(out / f"{name}.new.safetensors")
    for key, tuned in read_by_torch(out / f"{name}.tuned")["model"].items():
        assert (loaded[key] - tuned).norm() <= ERRORS[name] * tuned.norm(), key
