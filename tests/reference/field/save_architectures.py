"""Build transformers' architectures tiny, give every element a code of its own, and save each in two ways.

    python save_architectures.py OUT [CLASS ...]

`OUT/<class>/<variant>/` gets `files/` from `save_pretrained`, the state dict as `memory.safetensors`, and `facts.json`.
The variant `rich` has every optional bias and norm. The variant `deep` has the defaults, with more layers and experts.
A third, `untied`, shows the saved name of a tied head, where that may differ.
For a generative class, `rich/probes.json` says how the tensors change with each setting of the config.
Run again under transformers 4, it adds `older.json`. What is already in `OUT` is not built again.
`OUT/classes.json` lists all the classes that are worth observing, and why some could not be built. Their siblings, the
other classes, are kept only where the rules of their type are not enough, or where it has none, as with many towers.
"""

import copy
import gc
import json
import re
import shutil
import signal
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto as auto

GENERATIVE = (
    "CAUSAL_LM",
    "IMAGE_TEXT_TO_TEXT",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "MULTIMODAL_LM",
)
VARIANTS = {"rich": {"layers": 6, "experts": 4}, "deep": {"layers": 11, "experts": 12}}
MOST_ELEMENTS = 40_000_000
FIRST_CODE = 0x20000000  # as float32, these are ordinary numbers
LAYERS = re.compile(r"^(num|n)_(\w+_)?(layers?|blocks)$|^(en|de)coder_layers$|^depth$")
EXPERTS = re.compile(r"^(moe_)?(num|n)_(local_|routed_)?experts$")
OPTIONAL = re.compile(r"^(use_|add_)?((attention|mlp|qkv)_bias|bias|qk_norm|qk_layernorm)$")
# The first pattern that matches a key gives its size. The first few are the safest.
SIZES = {
    r"vocab|codebook_size": 64,
    r"(moe|expert)\w*(intermediate|ffn|hidden)\w*": 24,
    r"intermediate|ffn|d_ff|n_inner|ff_dim|mlp_dim|feedforward": 40,
    r"^(hidden_size|d_model|n_embd|embed_dim|dim)$": 32,
    r"(key_value|kv)_heads?$": 2,
    r"heads?$": 4,
    r"head_(dim|size)$|^d_kv$|^kv_channels$|^d_head$|rotary_dim": 8,
    r"per_tok|top_?k$": 2,
    r"^(n_group|topk_group|num_kv_shared_layers)$": 1,
    r"positions?(_embeddings)?$|^n_ctx$|seq_len|context_length": 64,
    r"(hidden|embed|projection|state|output|input)\w*_size|_dims?$|^dim_|^d_|channels$|_rank$|width$|hidden_sizes": 32,
}
# By model type, the settings that have no usable default, or that must agree with others.
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_expand": 2, "mamba_n_groups": 1}
FORECAST = {"prediction_length": 4, "context_length": 4}
NEEDS = {
    "bamba": MAMBA | {"attn_layer_indices": [1, 4]},
    "granitemoehybrid": MAMBA,
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "mamba2": {"num_heads": 4, "head_dim": 16, "n_groups": 1},
    "autoformer": FORECAST,
    "informer": FORECAST,
    "time_series_transformer": FORECAST,
    "bridgetower_vision_model": {"hidden_size": 64},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "emu3": {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4}},
    "apertus1p5": {"image_token_offset": 64, "audio_token_offset": 128},
    "apertus1p5_text": {"vocab_size": 192},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dots3_note_text": {"num_key_value_heads": 4, "per_layer_config": None},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24},
    "dots1": {"n_routed_experts": 12, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "esm": {"vocab_size": 64, "pad_token_id": 1},
    "esmc": {"num_key_value_heads": 4},
    "hunyuan_v1_moe": {"head_dim": 8, "num_experts": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3, "num_hidden_layers": 6},
    "mimi": {"upsample_groups": 32},
    "nemotron": {"num_key_value_heads": 2},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 24},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 3, "num_hidden_layers": 6},
    "radio": {"video_temporal_patch_size": 2},
    "reformer": {"is_decoder": True},
    **{name: {"head_dim": 8} for name in ("hunyuan_v1_dense", "hunyuan_vl_text", "ministral")},
    "hy_v4_vl_text": {"qk_rope_head_dim": 64},
    "ernie4_5_vl_moe_text": {"head_dim": 128, "hidden_size": 512, "moe_intermediate_size": [24, 16]},
}
PROBING_SECONDS = 6
# What `verify` expects of one class of these types does not hold for the others.
UNLIKE_EACH_OTHER = ("bros",)


def classes():
    """Every generative class, and after those, for the other model types, the bare model and one with a head."""
    tables, generative = auto_tables(), generative_items()
    covered = {model_type for model_type, _ in generative}
    heads = {model_type: name for table in tables.values() for model_type, name in table.items()}
    others = [item for item in (*tables[""].items(), *heads.items()) if item[0] not in covered]
    return list(dict.fromkeys([*class_names(generative), *class_names(others)]))


def bare_classes():
    """By model type, the class of `AutoModel`."""
    return {model_type: class_names([(model_type, name)])[0] for model_type, name in auto_tables()[""].items()}


def siblings():
    is_model = re.compile(r"(?!Auto|Data|.*PreTrainedModel).*(Model|ModelWithProjection|For[A-Z]\w+|Encoder)")
    return sorted(set(filter(is_model.fullmatch, dir(transformers))) - set(classes()))


def needs_rules(rich):
    """Says whether no other class stands for it, or its files differ from memory, or have an older spelling."""
    model_type = json.loads((rich / "files/config.json").read_text())["model_type"]
    facts = json.loads((rich / "facts.json").read_text())
    is_alone = model_type in UNLIKE_EACH_OTHER or not any(model_type in table for table in auto_tables().values())
    if is_alone and not facts["misloaded"]:
        return True
    names = facts["names"]
    with safe_open(rich / "files/model.safetensors", "pt") as saved:
        return set(saved.keys()) != set(names) or any(re.match(r"(text|vision)_model\.", name) for name in names)


def auto_tables():
    found = ((re.fullmatch("MODEL_(.*)MAPPING_NAMES", key), table) for key, table in vars(auto).items())
    return {match[1]: table for match, table in found if match}


def generative_items():
    return [item for task in GENERATIVE for item in auto_tables().get(f"FOR_{task}_", {}).items()]


def class_names(items):
    return sorted({name if isinstance(name, str) else name[0] for _, name in items})


def sections(config, path=""):
    """The config and those within it, by the dotted prefix of their keys."""
    found = {path: config}
    for key, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            found |= sections(value, f"{path}{key}.")
    return found


def shrunk(key, value, patterns, experts):
    if isinstance(value, list | tuple) and value and all(type(each) is int for each in value):
        return type(value)(shrunk(key, each, patterns, experts) for each in value)
    if type(value) is not int:
        return value
    if re.search(r"token_(id|index)$|_(idx|index)$", key):
        return min(value, 63) if "token" in key or "pad" in key else value
    size = experts if EXPERTS.search(key) else next((SIZES[p] for p in patterns if re.search(p, key)), value)
    return min(value, size)


def tiny(kind, patterns, rich, layers, experts):
    config = kind.config_class()
    for section in sections(config).values():
        settings = vars(section)
        deep = {
            value for key, value in settings.items() if LAYERS.search(key) and type(value) is int and value > layers
        }
        for key, value in settings.items():
            if LAYERS.search(key) and type(value) is int and value in deep:
                value = layers
            elif isinstance(value, list | tuple) and len(value) in deep:
                value = value[:layers]
            elif rich and value is False and OPTIONAL.search(key):
                value = True
            settings[key] = shrunk(key, value, patterns, experts)
        settings |= copy.deepcopy(NEEDS.get(section.model_type, {}))
        if not rich and settings.get("q_lora_rank") and layers == VARIANTS["deep"]["layers"]:
            settings["q_lora_rank"] = None  # the smaller models with latent attention project their queries directly
    return kind.config_class.from_dict(within(config.to_dict(), layers))


def within(settings, layers):
    """Drops the settings of single layers that the model no longer has."""
    settings = {key: within(own, layers) if isinstance(own, dict) else own for key, own in settings.items()}
    if by_layer := settings.get("per_layer_config"):
        settings["per_layer_config"] = {number: own for number, own in by_layer.items() if int(number) < layers}
    return settings


def skeleton(kind, config):
    with torch.device("meta"):
        return kind(config)


def built(kind, variant):
    """Shrinks less and less, until the class accepts the config."""
    attempts = [(count, variant == "rich", VARIANTS[variant]["layers"]) for count in (len(SIZES), len(SIZES) - 1)]
    attempts += [(count, False, layers) for layers in (VARIANTS[variant]["layers"], 999, 2) for count in (99, 10, 4, 1)]
    attempts.insert(2, (99, False, VARIANTS[variant]["layers"] - 1))
    errors = []
    for count, rich, layers in attempts:
        try:
            model = skeleton(kind, tiny(kind, list(SIZES)[:count], rich, layers, VARIANTS[variant]["experts"]))
            if sum(tensor.numel() for tensor in model.state_dict().values()) <= MOST_ELEMENTS:
                return model
            errors.append(ValueError("it is too large"))
        except Exception as error:
            errors.append(error)
    raise errors[0]


def ties(model):
    """By alias, the first name of the same tensor."""
    first = {}
    owners = {name: first.setdefault(id(tensor), name) for name, tensor in model.state_dict(keep_vars=True).items()}
    return {name: owner for name, owner in owners.items() if name != owner}


def with_tie(model, said):
    config = copy.deepcopy(model.config)
    for section in sections(config).values():
        vars(section)["tie_word_embeddings"] = said
    return skeleton(type(model), type(config).from_dict(config.to_dict()))  # some classes overrule the setting


def hides_a_name(rich):
    """Says whether a class renames tensors, and leaves out a tied one that an untied model would save."""
    facts = json.loads((rich / "facts.json").read_text())
    with safe_open(rich / "files/model.safetensors", "pt") as saved:
        return facts["ties"] != facts["ties_if_untied"] and not set(saved.keys()) <= set(facts["names"])


def encode(model):
    """Gives each element another code. Tensors that were one stay one."""
    start, coded = FIRST_CODE, {}
    for module in model.modules():
        for held in (module._parameters, module._buffers):
            for name, tensor in held.items():
                if tensor is not None and id(tensor) not in coded:
                    codes = torch.arange(start, start := start + tensor.numel(), dtype=torch.int32).view(tensor.shape)
                    codes = codes.view(torch.float32) if tensor.is_floating_point() else codes.to(tensor.dtype)
                    is_parameter = held is module._parameters
                    coded[id(tensor)] = tensor, torch.nn.Parameter(codes, False) if is_parameter else codes
                held[name] = None if tensor is None else coded[id(tensor)][1]


def shapes(model):
    return {name: list(tensor.shape) for name, tensor in model.state_dict().items()}


def settings_of(config):
    plain = {path + key: value for path, own in sections(config).items() for key, value in vars(own).items()}
    return {key: value for key, value in plain.items() if not isinstance(value, transformers.PretrainedConfig)}


def keys_read(kind, config):
    """The settings that the class looks at as it is built."""
    read, get = set(), transformers.PretrainedConfig.__getattribute__

    def noting(section, key):
        read.add((type(section), type(section).attribute_map.get(key, key)))
        return get(section, key)

    with mock.patch.object(transformers.PretrainedConfig, "__getattribute__", noting):
        skeleton(kind, config)
    return {path + key for path, own in sections(config).items() for key in vars(own) if (type(own), key) in read}


def probes(model):
    """Flips each switch, doubles each number and fills each blank in turn. A result is None if the class refuses."""
    kind, deadline = type(model), time.process_time() + PROBING_SECONDS
    settings, before, read = settings_of(model.config), shapes(model), keys_read(kind, copy.deepcopy(model.config))
    results = {}
    for key, value in settings.items():
        path, dot, word = key.rpartition(".")
        if word.startswith("_") or re.search("_token_(id|index)$", word):
            continue
        if isinstance(value, int) or (value is None and key in read):
            config = copy.deepcopy(model.config)
            vars(sections(config)[path + dot])[word] = not value if type(value) is bool else 2 * (value or 1)
            try:
                config = type(config).from_dict(config.to_dict())
                probed = settings_of(config)
                is_same = all(probed.get(own) == settings.get(own) for own in read if "._" not in f".{own}")
                after = before if is_same else shapes(skeleton(kind, config))
                changed = {name: after.get(name) for name in before | after if before.get(name) != after.get(name)}
                results[key] = {"changed": changed, "names": list(after) if after.keys() - before.keys() else None}
            except Exception:
                results[key] = None
        if time.process_time() > deadline:
            return None
    found = {"settings": settings, "read": sorted(read), "results": results}
    with suppress(Exception):
        wide = skeleton(kind, tiny(kind, [], False, **VARIANTS["rich"]))
        found["wide"] = {"settings": settings_of(wide.config), "shapes": shapes(wide)}
    return found


def misloaded(kind, memory, files):
    """The tensors that differ when transformers loads these files."""
    try:
        loaded = kind.from_pretrained(files, dtype=torch.float32).state_dict()
    except Exception as error:
        return [f"{type(error).__name__}: {error}"[:200]]
    return [name for name, own in memory.items() if not torch.equal(own, loaded.get(name, own[None]))]


def either_way(model, files):
    """The stacked experts that also load from files that hold them transposed."""
    saved = load_file(files / "model.safetensors")
    stacked = [name for name, own in saved.items() if "experts" in name and own.ndim == 3]
    if not stacked:
        return []
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(files / "config.json", folder)
        save_file(saved | {name: saved[name].mT.contiguous() for name in stacked}, f"{folder}/model.safetensors")
        return [] if misloaded(type(model), model.state_dict(), folder) else stacked


def own_embedding(model):
    """The class of the input embedding, if that does more than look rows up."""
    with suppress(NotImplementedError, AttributeError):
        if (kind := type(model.get_input_embeddings())).forward is not torch.nn.Embedding.forward:
            return kind.__name__
    return ""


def facts_of(model):
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return {
        "names": list(model.state_dict()),
        "parameters": list(parameters),
        "frozen": [name for name, parameter in parameters.items() if not parameter.requires_grad],
        "layer_norms": [name for name, module in model.named_modules() if isinstance(module, torch.nn.LayerNorm)],
        "conv1d": [name for name, module in model.named_modules() if type(module).__name__ == "Conv1D"],
        "ties": ties(model),
        "tp_plan": model.tp_plan or {},
        "own_embedding": own_embedding(model),
        "base_model_prefix": model.base_model_prefix,
        "may_be_missing": sorted(model._keys_to_ignore_on_load_missing or ()),
        "may_be_surplus": sorted(model._keys_to_ignore_on_load_unexpected or ()),
        "defaults": settings_of(model.config_class()),
    }


def observe(name, variant, folder):
    if variant == "untied" and not hides_a_name(folder.with_name("rich")):
        return
    model = built(getattr(transformers, name), variant.replace("untied", "rich"))
    model = with_tie(model, False) if variant == "untied" else model
    facts, probed = facts_of(model), None
    if variant == "rich":
        facts |= {"ties_if_tied": ties(with_tie(model, True)), "ties_if_untied": ties(with_tie(model, False))}
        probed = probes(model) if name in class_names(generative_items()) else None
    encode(model)
    folder.mkdir(parents=True, exist_ok=True)
    save_file({key: tensor.clone() for key, tensor in model.state_dict().items()}, folder / "memory.safetensors")
    model.save_pretrained(folder / "files")
    if variant == "rich":
        facts |= {
            "misloaded": misloaded(type(model), model.state_dict(), folder / "files"),
            "either_way": either_way(model, folder / "files"),
        }
        (folder / "probes.json").write_text(json.dumps(probed, default=str))
    (folder / "facts.json").write_text(json.dumps(facts, default=str))


def observe_older(name, variant, folder):
    """Under transformers 4, notes only the order of the parameters."""
    if hasattr(transformers, name) and folder.exists():
        names = [own for own, _ in built(getattr(transformers, name), variant).named_parameters(remove_duplicate=False)]
        (folder / "older.json").write_text(json.dumps(names))


def give_up(*_):
    raise TimeoutError("it takes too long to build")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    gc.freeze()  # each collection would otherwise walk all of torch
    signal.signal(signal.SIGVTALRM, give_up)
    out, failures, is_older = Path(sys.argv[1]), {}, transformers.__version__.startswith("4.")
    others = siblings()
    for name in sys.argv[2:] or [*(class_names(generative_items()) if is_older else classes()), *others]:
        try:
            for variant in VARIANTS if is_older else (*VARIANTS, "untied"):
                signal.setitimer(signal.ITIMER_VIRTUAL, 30, 1)
                if not (out / name / variant / ("older.json" if is_older else "facts.json")).exists():
                    (observe_older if is_older else observe)(name, variant, out / name / variant)
                if name in others and not is_older and not needs_rules(out / name / "rich"):
                    shutil.rmtree(out / name)
                    break
        except Exception as error:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            failures[name] = f"{type(error).__name__}: {' '.join(str(error).split()):.160}"
            print(name, failures[name], flush=True)
            if not is_older:
                shutil.rmtree(out / name, ignore_errors=True)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    if not is_older:
        listing = {"version": transformers.__version__, "classes": classes(), "siblings": others, "failures": failures}
        (out / "classes.json").write_text(json.dumps(listing | {"bare": bare_classes()}))
