"""What an export or a conversion changes is said, and what it must not change stays."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpttool
from ckpttool.core.errors import unless_malformed
from tests.corpus import FIXTURES, case, config_file, each, healthy_cases
from tests.formats.state_dict.test_state_dicts import job, saved

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

LLAMA = case("hf/llama-sharded")
FINE = 7 + torch.arange(4) / 1000  # all equal in bfloat16


def with_config(source, into, **changes):
    root = source.copy(into)
    config = json.loads((root / "config.json").read_text()) | changes
    (root / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value != "absent"}))
    return root


def exported_config(source, into, **options):
    ckpttool.convert(source, into / "out", "hf", **options)
    return json.loads((into / "out/config.json").read_text())


@pytest.mark.parametrize(
    "exact",
    [
        {"mlp.gate.e_score_correction_bias": FINE},
        {"mlp.router.expert_bias": FINE},
        {"q.weight": torch.ones(4, 1, dtype=torch.uint8), "q.weight.absmax": FINE, "q.weight.quant_map": FINE + 1},
        {"q.weight": FINE, "q.weight.quant_state.bitsandbytes__nf4": torch.ones(4, dtype=torch.uint8)},
        {"q.qweight": torch.ones(4, dtype=torch.int32), "q.scales": FINE},
        {"attn.k_scale": FINE},
        {"optimizer.state.q.weight.exp_avg_sq_row": FINE},
    ],
    ids=lambda exact: list(exact)[-1],
)
def test_dtype_leaves_and_names_what_it_must_not_narrow(exact, tmp_path):
    plain = {"q.bias": FINE + 2, "layer_scale": FINE + 3, "mlp.gate.weight": FINE + 4}
    save_file(exact | plain, tmp_path / "source.safetensors")
    report = ckpttool.convert(tmp_path / "source.safetensors", tmp_path / "out", "safetensors", dtype="bf16")
    expected = exact | {name: weight.bfloat16() for name, weight in plain.items()}
    got = {key.removeprefix("model/"): tensor for key, tensor in load_file(tmp_path / "out").items()}
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert all(name in "".join(report.assumptions) for name, tensor in exact.items() if tensor.is_floating_point())


@pytest.mark.parametrize("keys", [("state", "param_groups"), ("state",)])
def test_dtype_leaves_adafactors_state(keys, tmp_path):
    model = torch.nn.Linear(3, 4, bias=False)
    optimizer = torch.optim.Adafactor(model.parameters())
    model(torch.rand(3)).square().sum().backward()
    optimizer.step()
    source = saved({key: optimizer.state_dict()[key] for key in keys}, tmp_path / "optimizer.pt")
    ckpttool.convert(source, tmp_path / "out.pt", "torch", dtype="bf16")
    expected = {f"{role}/0": optimizer.state[model.weight][role] for role in ("row_var", "col_var")}
    torch.testing.assert_close(torch.load(tmp_path / "out.pt"), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("mode", "warnings"), [("train", 1), ("eval", 0)])
def test_a_schedule_free_run_in_train_mode_warns(mode, warnings, tmp_path):
    report = ckpttool.convert(
        FIXTURES / f"opaque/schedule-free-{mode}.pt", tmp_path / "out", "torch", weights_only=True
    )
    assert ["optimizer.eval()" in warning.message for warning in report.warnings] == [True] * warnings


@pytest.mark.parametrize("to", ["dcp", "deepspeed"])
@pytest.mark.parametrize("with_like", [False, True])
def test_betas_that_the_source_never_had_are_printed(to, with_like, tmp_path):
    state, options = job(), {}
    if with_like:
        options["like"] = ckpttool.convert(saved(state, tmp_path / "job.pt"), tmp_path / "like", to).destination
    for group in state["optimizer"]["param_groups"]:
        del group["betas"]
        group["maximize"] = True
    said = " ".join(ckpttool.convert(saved(state, tmp_path / "source.pt"), tmp_path / "out", to, **options).assumptions)
    assert "does not record the optimizer's betas, which is taken to be (0.9, 0.999)" in said
    assert "'maximize': True" in said


@pytest.mark.parametrize("to", ["dcp", "deepspeed"])
def test_an_optimizer_with_one_moment_does_not_become_adam(to, tmp_path):
    state = job()
    for fields in state["optimizer"]["state"].values():
        del fields["exp_avg_sq"]
    with pytest.raises(ckpttool.UnsupportedError, match="keeps exp_avg, and the job's"):
        ckpttool.convert(saved(state, tmp_path / "lion.pt"), tmp_path / "out", to)


def test_a_config_that_was_given_is_not_asked_for(tmp_path):
    config = with_config(LLAMA, tmp_path, model_type="unheard_of") / "config.json"
    for to in ("megatron", "nanotron", "torchtitan"):
        with pytest.raises(
            ckpttool.UsageError, match=r"unheard_of is no known family|no model of the type unheard_of"
        ) as raised:
            ckpttool.convert(case("dcp/fsdp2-dp3").checkpoint, tmp_path / "out", to, config=config, weights_only=True)
        assert "--config" not in str(raised.value)


def test_a_one_file_export_records_the_config_that_it_is_given(tmp_path):
    source = case("dcp/fsdp2-dp3")
    ckpttool.convert(source.checkpoint, tmp_path / "out.pt", "torch", config=config_file(source, tmp_path))
    assert exported_config(tmp_path / "out.pt", tmp_path)["model_type"] == "llama"


def test_a_slip_of_ours_is_not_laid_on_the_file(monkeypatch):
    def message():
        with pytest.raises(ckpttool.UnsupportedError) as raised, unless_malformed("x is not laid out as usual"):
            ckpttool.core.units.byte_count(None)
        return str(raised.value)

    assert "or this is a bug in ckpttool" in message()
    assert "at ckpttool/core/units.py:" in message()
    assert "Traceback" not in message()
    monkeypatch.setenv("CKPTTOOL_TRACEBACK", "1")
    assert "Traceback" in message()


SCALING = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_parameters": SCALING | {"rope_theta": 5e5}, "rope_theta": "absent", "rope_scaling": "absent"},
        {"rope_parameters": "absent", "rope_theta": 5e5, "rope_scaling": SCALING},
    ],
)
def test_rope_is_written_for_both_versions_of_transformers(spelling, tmp_path):
    source = with_config(LLAMA, tmp_path, **spelling)
    config = exported_config(source, tmp_path)
    assert (config["rope_theta"], config["rope_scaling"]) == (5e5, SCALING)
    assert config["rope_parameters"] == SCALING | {"rope_theta": 5e5}
    assert ckpttool.diff(source, tmp_path / "out").equal


def test_a_token_that_is_not_recorded_keeps_its_default(tmp_path):
    config = exported_config(case("megatron/v021-llama-tp2-pp2").checkpoint, tmp_path)
    assert not {"bos_token_id", "eos_token_id"} & config.keys()


def test_tokenizer_processor_templates_and_code_travel(tmp_path):
    files = {
        "tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["my_tokens.Tokenizer", null]}}',
        "my_tokens.py": "from .helpers import split\n",
        "helpers.py": "",
        "modeling_mine.py": "",
        "qwen.tiktoken": "YQ== 0\n",
        "sentencepiece.bpe.model": "pieces",
        "tekken.json": "{}",
        "video_preprocessor_config.json": "{}",
        "processor_config.json": "{}",
        "chat_template.jinja": "{{ messages }}",
        "additional_chat_templates/tools.jinja": "{{ tools }}",
    }
    source, base = case("dcp/fsdp2-dp3"), tmp_path / "base"
    (base / "additional_chat_templates").mkdir(parents=True)
    for name, text in (files | {"train.py": "", "zero_to_fp32.py": ""}).items():
        (base / name).write_text(text)
    report = ckpttool.convert(source.checkpoint, tmp_path / "out", "hf", config=config_file(source, base))
    copied = {file.path for file in report.files if not file.path.startswith(("model.", "config."))}
    assert {name: (tmp_path / "out" / name).read_text() for name in copied} == files


@each(healthy_cases("hf"))
def test_a_model_equals_its_own_export(case, tmp_path):
    ckpttool.convert(case.checkpoint, tmp_path / "out", "hf")
    assert ckpttool.diff(case.checkpoint, tmp_path / "out").equal
    assert ckpttool.diff(tmp_path / "out", case.checkpoint).equal


@pytest.mark.parametrize(
    ("name", "to"),
    [
        ("megatron/v021-mixtral-legacy-ep2", "hf"),
        ("nanotron/v12-tied-tp2-pp2", "hf"),
        ("peft/lora-zero3-trainer-dp2", "peft"),
    ],
)
def test_a_runs_weights_equal_their_export(name, to, tmp_path):
    ckpttool.convert(case(name).checkpoint, tmp_path / "out", to)
    report = ckpttool.diff(case(name).checkpoint, tmp_path / "out", only="model,state")
    assert report.equal
    assert report.compared >= sum(len(load_file(file)) for file in (tmp_path / "out").glob("*.safetensors"))


def test_masks_and_spelling_make_no_difference_and_a_setting_does(tmp_path):
    source = with_config(case("hf/gpt2"), tmp_path, n_inner=None, architectures="absent")
    weights = load_file(source / "model.safetensors") | {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    save_file(weights, tmp_path / "new", {"format": "pt"})
    shutil.move(tmp_path / "new", source / "model.safetensors")
    config = exported_config(source, tmp_path)
    report = ckpttool.diff(source, tmp_path / "out")
    assert report.equal
    assert "transformer.h.0.attn.bias" in report.not_compared[0]
    (tmp_path / "out/config.json").write_text(json.dumps(config | {"layer_norm_epsilon": 0.5}))
    assert "model_config.layer_norm_epsilon" in [
        change.path for change in ckpttool.diff(source, tmp_path / "out").state
    ]
