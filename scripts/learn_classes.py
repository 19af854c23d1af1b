"""Infers from models that transformers saved what each class holds and how its files differ, and writes the table.

    ORACLES/torch tests/reference/field/save_architectures.py SAVED
    ORACLES/transformers-4 tests/reference/field/save_architectures.py SAVED
    python scripts/learn_classes.py SAVED

Every element of those models has a code of its own, so a saved tensor shows where it came from. Rules are learnt from
the variant `rich`. A class is refused unless they also turn `deep`, with its further layers and experts, both ways.
"""

import functools
import itertools
import json
import math
import re
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace
from safetensors.numpy import load_file

import ckpttool
from ckpttool.checks.config.described import Described
from ckpttool.checks.config.rules import RULES
from ckpttool.core.arrays.dtypes import dtype_of
from ckpttool.core.arrays.lazy import constant, zeros
from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.state import Topology, TrainingState
from ckpttool.core.tensors import Role, Tensor
from ckpttool.engine.fetch import fetch
from ckpttool.mapping.architecture import Model
from ckpttool.mapping.classes.braces import braced, expanded
from ckpttool.mapping.classes.expectations import size_of
from ckpttool.mapping.classes.forms import in_memory_form, in_saved_form
from ckpttool.mapping.classes.order import in_module_order
from ckpttool.mapping.classes.rules import Fusion, Rename, numbers_in, renamed_by, setting, template_of
from ckpttool.mapping.classes.table import PATH, Expectations, ModelClass
from ckpttool.mapping.tables import usual_names

NO_BEARING = re.compile(
    r"(^|\.)(_.*|dtype|transformers_version|model_type|problem_type|\w*(_act|activation|act_fn)\w*)$"
)
RATIO = re.compile(r"^(?!.*scal).*(ratio|factor|expan|mult)")
TRAINER_SPARES = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm(\.|$)")


class NoRuleError(Exception):
    pass


@dataclass(frozen=True)
class Observation:
    memory: dict
    saved: dict
    config: dict
    facts: dict
    probes: dict | None
    older: list | None

    @staticmethod
    def of(folder):
        facts, memory = json.loads((folder / "facts.json").read_text()), load_file(folder / "memory.safetensors")
        config = json.loads((folder / "files/config.json").read_text())
        saved = load_file(folder / "files/model.safetensors")
        further = (
            json.loads(p.read_text()) if p.exists() else None for p in (folder / "probes.json", folder / "older.json")
        )
        return Observation({name: memory[name] for name in facts["names"]}, saved, config, facts, *further)

    @property
    def shapes(self):
        return {name: list(tensor.shape) for name, tensor in self.memory.items()}

    @property
    def results(self):
        return {key: result for key, result in (self.probes or {}).get("results", {}).items() if result}

    def origins(self):
        """By saved tensor, the tensors in memory that its elements come from, in the order of their first elements."""
        coded = {name: t for name, t in self.memory.items() if t.dtype == np.float32 and t.size}
        starts = {
            int(t.reshape(-1)[:1].view(np.int32)[0]): self.facts["ties"].get(name, name) for name, t in coded.items()
        }
        bounds, aliases = sorted(starts), defaultdict(list)
        for alias, owner in self.facts["ties"].items():
            aliases[owner].append(alias)
        for name, tensor in self.saved.items():
            if tensor.dtype == np.float32 and tensor.size:
                places = np.searchsorted(bounds, tensor.reshape(-1).view(np.int32), "right") - 1
                owners = [starts[bounds[at]] for at in places[np.sort(np.unique(places, return_index=True)[1])]]
                yield name, [max([owner, *aliases[owner]], key=lambda own: likeness(own, name)) for owner in owners]


def likeness(first, second):
    one, two = first.split("."), second.split(".")
    return len(
        list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one[::-1], two[::-1], strict=False)))
    ), -len(set(one) ^ set(two))


def with_numbers(name, marks):
    """Puts a mark in place of each number in turn. None keeps the number."""
    marks = iter(marks)
    return ".".join((next(marks, None) or word) if word.isdecimal() else word for word in name.split("."))


def learn_renames(pairs):
    """Takes the most general rule for each pair that no earlier rule serves, and that misleads no other pair."""
    renames, one_of_each_kind = [], {tuple(map(template_of, pair)): pair for pair in reversed(pairs)}.values()

    def is_right(rules, memory, saved):
        return renamed_by(rules, memory, True) == saved and renamed_by(rules, saved, False) == memory

    for memory, saved in pairs:
        if not is_right(renames, memory, saved):
            served = [pair for pair in one_of_each_kind if is_right(renames, *pair)]
            for rename in sorted(candidates(memory, saved), key=lambda rule: len(numbers_in(rule.memory))):
                if all(is_right([*renames, rename], *pair) for pair in [(memory, saved), *served]):
                    renames.append(rename)
                    break
            else:
                raise NoRuleError(f"it saves {memory} as {saved}")
    return tuple(renames)


def candidates(memory, saved):
    one, two = memory.split("."), saved.split(".")
    for common in range(likeness(memory, saved)[0], -1, -1):
        ends = ["".join(f"{word}." for word in words[: len(words) - common]) for words in (one, two)]
        shared = len(list(itertools.takewhile(lambda p: p[0] == p[1], zip(*map(numbers_in, ends), strict=False))))
        for count in range(shared, -1, -1):
            yield Rename(*(with_numbers(end, "#" * count) for end in ends))


def learn_fusion(whole, parts, is_saved_whole, seen):
    """Tries each form of fusion until one gives the parts that were seen."""
    (of_whole, of_parts) = (seen.saved, seen.memory) if is_saved_whole else (seen.memory, seen.saved)
    parts = sorted(parts, key=lambda part: position(of_parts[part], of_whole[whole]))
    shared = len(numbers_in(whole))
    is_stacked = len(numbers_in(parts[0])) > shared and len({template_of(part) for part in parts}) < len(parts)
    templates = tuple(dict.fromkeys(with_numbers(part, "#" * shared + "*" * is_stacked) for part in parts))
    section = next((key for key in seen.config if key.endswith("vision_config") and "vis" in whole + parts[0]), None)
    section = section or ("text_config" if "text_config" in seen.config else "")
    heads, kv_heads = (f"{section}.{key}".lstrip(".") for key in ("num_attention_heads", "num_key_value_heads"))
    by_heads = [(heads, kv_heads, kv_heads)] * (len(templates) == 3)
    for form in itertools.product((None, heads), (False, True), (False, True), (0, 1), [(), *by_heads]):
        rope, transposed, interleaved, axis, shares = form
        fusion = Fusion(template_of(whole), templates, is_saved_whole, transposed, axis, interleaved, shares, rope)
        try:
            made = [fetch(array) for array in fusion.take_apart(constant(of_whole[whole]), seen.config)]
        except (ValueError, IndexError, ckpttool.CkpttoolError):
            continue
        if len(made) == len(parts) and all(map(np.array_equal, made, map(of_parts.get, parts))):
            return fusion
    raise NoRuleError(f"it rearranges {whole} in a way that ckpttool has no rule for")


def position(part, whole):
    return int(np.flatnonzero(whole.reshape(-1) == part.reshape(-1)[0])[0]) if part.reshape(-1)[0] in whole else -1


def learn_rules(seen):
    origins, uses = dict(seen.origins()), defaultdict(list)
    for saved, names in origins.items():
        for name in names:
            uses[name].append(saved)
    pairs, fusions = [], {}
    for name in (name for name in seen.memory if name in uses):
        sources = {origin for saved in uses[name] for origin in origins[saved]}
        if len(sources) > 1 and len(uses[name]) > 1:
            raise NoRuleError(f"it regroups {name} with other tensors")
        saved = uses[name][0]
        if len(sources) == len(uses[name]) == 1 and np.array_equal(seen.memory[name], seen.saved[saved]):
            pairs.append((name, saved))
        elif len(uses[name]) > 1 or (len(sources) == 1 and len(seen.memory[name].shape) > len(seen.saved[saved].shape)):
            if template_of(name) not in fusions:
                fusions[template_of(name)] = learn_fusion(name, uses[name], False, seen)
        elif template_of(saved) not in fusions:
            fusions[template_of(saved)] = learn_fusion(saved, origins[saved], True, seen)
    uncoded = [[name for name, t in side.items() if t.dtype != np.float32] for side in (seen.memory, seen.saved)]
    for name in uncoded[0]:
        same = (saved for saved in uncoded[1] if np.array_equal(seen.memory[name], seen.saved[saved]))
        if saved := max(same, key=lambda saved: likeness(name, saved), default=None):
            pairs.append((name, saved))
    return pairs, fusions, uses.keys()


def learn_ties(seen, kept):
    """The name that the files keep owns the tie. Numbers that both names share may be any."""
    groups = defaultdict(list)
    for alias, owner in (seen.facts["ties_if_tied"] | seen.facts["ties"]).items():
        groups[owner].append(alias)
    ties, always = {}, set()
    for first, aliases in groups.items():
        owner = next((name for name in (first, *aliases) if name in kept), first)
        for alias in (name for name in (first, *aliases) if name != owner):
            is_each_layer = numbers_in(alias) == numbers_in(owner)
            if not is_each_layer and template_of(alias) == template_of(owner):
                raise NoRuleError(f"its config decides which layers share {template_of(owner)}")
            pair = (template_of(alias), template_of(owner)) if is_each_layer else (alias, owner)
            ties[pair] = alias in seen.facts["ties"] or owner in seen.facts["ties"]
            if (alias if alias != first else owner) in seen.facts["ties_if_untied"]:
                always.add(pair[0])
    is_default = any(is_tied for (alias, _), is_tied in ties.items() if alias not in always)
    return {"ties": tuple(ties), "always_tied": tuple(sorted(always)), "is_tied_by_default": is_default}


def merged_order(models, optional=()):
    """Returns the templates of all these models in one order. One of an `optional` model must have a certain place."""
    children, uncertain = defaultdict(list), set()
    for names in (*models, *optional):
        own = defaultdict(dict)
        for words in (name.split(".") for name in names):
            for depth, word in enumerate(words):
                own[".".join(words[:depth])][template_of(word)] = None
        for module, words in dict.fromkeys((template_of(module), tuple(words)) for module, words in own.items()):
            known = children[module]
            for at, word in enumerate(words):
                if word not in known:
                    start = known.index(words[at - 1]) + 1 if at and words[at - 1] in known else 0
                    stop = next((known.index(later) for later in words[at:] if later in known), len(known))
                    if any((module, other) in uncertain for other in known[start:stop]):
                        break
                    known.insert(start, word)
                    uncertain |= set() if any(names is model for model in models) else {(module, word)}

    def below(module):
        paths = (f"{module}.{word}".lstrip(".") for word in children[module])
        return [name for path in paths for name in below(path)] or [module]

    return below("")


def templates(names):
    return braced(dict.fromkeys(map(template_of, names)))


def learn_order(kind, rich, deep):
    """A tied weight is listed where it first occurs, so that must be its owner."""
    firsts = {template_of(name) for name in rich.facts["ties_if_tied"].values()}
    is_ordered = not any(template_of(alias) in firsts for alias, _ in kind.ties)
    for names in (seen.facts["parameters"] for seen in (rich, deep)):
        is_ordered &= in_module_order(sorted(names), kind, 5) == names
    kind = replace(kind, is_ordered=is_ordered)
    if older := [seen.older for seen in (rich, deep) if seen.older]:
        for text in ("", braced(merged_order(older))):
            candidate = replace(kind, in_version_4=text)
            if all(in_module_order(sorted(names), candidate, 4) == names for names in older):
                return candidate
    return kind


def learn_tp(seen):
    """A plan names modules or parameters, with `*` for a number."""
    axes = defaultdict(list)
    for name in seen.facts["parameters"]:
        starred, ndim = template_of(name).replace("#", "*"), seen.memory[name].ndim
        style = seen.facts["tp_plan"].get(starred) or seen.facts["tp_plan"].get(starred.rpartition(".")[0], "")
        if style == "embedding_rowwise" or "colwise" in style:
            axes[ndim - 1 if name.endswith("bias") else max(ndim - 2, 0)].append(name)
        elif "rowwise" in style and ndim > 1 and not name.endswith("bias"):
            axes[ndim - 1].append(name)
    return {axis: templates(names) for axis, names in sorted(axes.items())}


def learn_groups(kind, rich, deep):
    """Groups the tensors of a layer, or of one outer module, that came and went together under every setting."""
    models = [rich.memory, deep.memory, rich.probes["wide"]["shapes"]]
    for changed in (result["changed"] for result in rich.results.values()):
        models.append([name for name, shape in (rich.shapes | changed).items() if shape is not None])
    places = defaultdict(set)
    for index, names in enumerate(models):
        for name in names:
            places[template_of(name)].add((index, numbers_in(name)))
    groups = defaultdict(list)
    for name, tensor in {template_of(name): tensor for name, tensor in (rich.memory | deep.memory).items()}.items():
        is_optional = any(re.search(pattern, name.replace("#", "0")) for pattern in rich.facts["may_be_missing"])
        is_computed = name in expanded(kind.buffers) and not usual_names.ROUTER_BIAS.search(name)
        if tensor.dtype == np.float32 and not (is_optional or is_computed or name in kind.unsaved):
            scope = name.rpartition("#")[0] or ".".join(name.split(".")[:-2])
            groups[scope, frozenset(places[name])].append(name)
    # The outermost modules are heads, which another class of the same type does not have.
    return tuple(braced(names) for (scope, _), names in groups.items() if scope and len(names) > 1)


def learn_product(name, axis, rich):
    """Doubling a key doubles or halves a size that is a product. Anything else leaves the size unknown."""
    size, settings, powers = rich.memory[name].shape[axis], rich.probes["settings"], {}
    for key, result in rich.results.items():
        shape = result["changed"].get(name)
        if shape and shape[axis : axis + 1] != [size]:
            ratio = shape[axis] / size if len(shape) == rich.memory[name].ndim and size else None
            if type(settings[key]) is not int or not settings[key] or ratio not in (2, 0.5):
                return ""
            powers[key] = 1 if ratio == 2 else -1
    factor = size / math.prod(settings[key] ** power for key, power in powers.items())
    if 1 not in powers.values() or factor not in (1, 2, 3, 4):
        return ""
    above = [str(int(factor))] * (factor != 1) + [key for key, power in powers.items() if power == 1]
    return "*".join(above) + "".join(f"/{key}" for key, power in powers.items() if power == -1)


def learn_shapes(kind, rich, deep):
    """A product counts only if it holds in every layer of every model, also at the class's full width."""
    wide, found = rich.probes["wide"], defaultdict(list)
    others = [(rich.shapes, rich.config), (deep.shapes, deep.config), (wide["shapes"], nested(wide["settings"]))]
    sizes = defaultdict(list)
    for shapes, config in others:
        for name, shape in shapes.items():
            sizes[template_of(name)].append((shape, config))
    for template, name in {template_of(name): name for name in rich.facts["parameters"]}.items():
        products = [learn_product(name, axis, rich) for axis in range(rich.memory[name].ndim)]
        for shape, config in sizes[template]:
            is_right = [len(shape) == len(products) and size_of(p, config) == shape[i] for i, p in enumerate(products)]
            products = [product * right for product, right in zip(products, is_right, strict=True)]
        if len(products) > 1 and any(products):
            fusion = next((f for f in kind.fusions if template in f.side(saved=False)), None)
            # A tensor whose elements only change places in the files has two shapes under one name.
            if not (fusion and template in fusion.side(saved=True)):
                found[",".join(products)].append(template)
            if fusion and fusion.stacks_experts and not (fusion.is_saved_whole or fusion.transposed or fusion.axis):
                rows = products[1] if len(fusion.parts) == 1 else products[1].partition(f"{len(fusion.parts)}*")[2]
                found[",".join([rows, *products[2:]])] += [part.replace("*", "#") for part in fusion.parts]
    return {products: braced(names) for products, names in found.items()}


def nested(settings):
    config = {}
    for key, value in settings.items():
        *sections, word = key.split(".")
        functools.reduce(lambda at, section: at.setdefault(section, {}), sections, config)[word] = value
    return config


def learn_layers(rich, deep):
    """The key of a stack has its length in both variants. Where several have, doubling them tells."""

    def lengths(names):
        layers = {match[0] for name in names if (match := re.match(r"(.*?)\.\d+(?=\.)", name))}
        return Counter(layer.rpartition(".")[0] for layer in layers)

    found, few, many = {}, lengths(rich.memory), lengths(deep.memory)
    for stack in sorted(few):
        keys = [
            key
            for key, n in rich.probes["settings"].items()
            if n == few[stack] and setting(deep.config, key) == many[stack]
        ]
        grown = [k for k in keys if k in rich.results and f"{stack}.{few[stack]}." in str(rich.results[k]["changed"])]
        if len(keys := grown or [key for key in keys if key not in rich.results and few[stack] != many[stack]]) == 1:
            found[stack] = keys[0]
    return found


def learn_expectations(kind, rich, deep):
    if not (rich.probes and "wide" in rich.probes):
        return None
    probes, assumes = rich.probes, {}
    for key in probes["read"]:
        value, wide = probes["settings"].get(key), probes["wide"]["settings"].get(key)
        is_fixed = probes["results"].get(key, True) is None and value == wide == setting(deep.config, key, value)
        if NO_BEARING.search(key):
            continue
        if value and isinstance(value, list) and all(isinstance(entry, str) for entry in value):
            assumes[key] = sorted({*value, *(setting(deep.config, key) or ())})
        elif isinstance(value, str) or is_fixed or (isinstance(value, float) and RATIO.search(key.rpartition(".")[2])):
            assumes[key] = value
    assumes |= {f"{section}.model_type": seen for section, seen in kind.backbones.items()}
    matter = (key for key, result in rich.results.items() if result["changed"] and type(probes["settings"][key]) is int)
    positive = [key for key in matter if probes["settings"][key] and setting(deep.config, key)]
    found = learn_groups(kind, rich, deep), learn_shapes(kind, rich, deep), learn_layers(rich, deep)
    return Expectations(*found, braced(positive), assumes)


def learn_irregular(kind, observations):
    """Runs the rules of `verify` on the healthy models, as files and as a job holds them."""
    failing = set()
    for seen in observations:
        for format, arrays in (("hf", seen.saved), ("dcp", seen.memory)):
            tensors = by_key(Tensor(Role.MODEL, name, zeros(dtype_of(a.dtype), a.shape)) for name, a in arrays.items())
            model = Described(Checkpoint(format, tensors, TrainingState(), Topology(), ()), seen.config)
            model.kind = kind
            failing |= {name for name, rule in RULES.items() if any(rule(model))}
    return tuple(sorted(failing))


def model_of(arrays):
    return Model(by_key(Tensor(Role.MODEL, name, constant(array)) for name, array in arrays.items()), {})


def check(kind, seen):
    """Tensors that the class does not save, and ties that it saves twice, may be in one form only."""
    for turn, given, wanted in ((in_saved_form, seen.memory, seen.saved), (in_memory_form, seen.saved, seen.memory)):
        made, tied = turn(model_of(given), kind, seen.config).weights, {*itertools.chain(*seen.facts["ties"].items())}
        for name in sorted(made.keys() | wanted.keys()):
            is_same = name in made and name in wanted and np.array_equal(fetch(made[name].array), wanted[name])
            is_twice = turn is in_saved_form and name not in wanted and renamed_by(kind.renames, name, False) in tied
            held = renamed_by(kind.renames, name, False) if turn is in_saved_form else name
            if not (is_same or is_twice or template_of(held) in kind.unsaved):
                raise NoRuleError(f"no rule holds for {template_of(name)} at every size")


def learn_tensors(name, rich, deep):
    optional = [result["names"] for result in rich.results.values() if result["names"]]
    order, both = merged_order([rich.memory, deep.memory], optional), (rich, deep)
    parameters = {template_of(own) for seen in both for own in seen.facts["parameters"]}
    norms = (f"{module}.weight" for module in rich.facts["layer_norms"])
    sections = {key: own.get("model_type") for key, own in rich.config.items() if isinstance(own, dict)}
    hidden = setting(rich.config, "text_config.hidden_size", rich.config.get("hidden_size"))
    return ModelClass(
        rich.config["model_type"],
        name,
        braced(order),
        buffers=templates(own for seen in both for own in seen.memory if template_of(own) not in parameters),
        layer_norms=templates(own for own in norms if own in rich.memory and not TRAINER_SPARES.search(own.lower())),
        prefix=sys.intern(rich.facts["base_model_prefix"]),
        backbones={key: own for key, own in sections.items() if own and not own.startswith(rich.config["model_type"])},
        loads_either_way=tuple(
            {template_of(own): rich.memory[own].shape.index(hidden, 1) for own in rich.facts["either_way"]}.items()
        ),
        conv1d=templates(f"{module}.weight" for module in rich.facts["conv1d"]),
        tp=(tp := learn_tp(rich)),
        tp_styles=tuple(sorted(set(rich.facts["tp_plan"].values()))) if tp else (),
        own_embedding=rich.facts["own_embedding"] if tp else "",
    )


def learn(folder):
    rich, deep = (Observation.of(folder / variant) for variant in ("rich", "deep"))
    untied = [Observation.of(folder / "untied")] if (folder / "untied/facts.json").exists() else []
    kind = learn_tensors(folder.name, rich, deep)
    try:
        pairs, fusions, kept = learn_rules(rich)
        for seen in (deep, *untied):  # only for the tensors that `rich` does not show
            known = {template_of(memory) for memory, _ in pairs}
            further, more, _ = learn_rules(seen)
            pairs, fusions = pairs + [pair for pair in further if template_of(pair[0]) not in known], more | fusions
        renames, fusions = learn_renames(pairs), tuple(fusions.values())
        lost = (n for n, t in rich.memory.items() if t.dtype == np.float32 and t.size and n not in kept)
        tied = {*rich.facts["ties"], *(owner for alias, owner in rich.facts["ties"].items() if alias in kept)}
        unsaved = tuple(dict.fromkeys(template_of(name) for name in lost if name not in tied))
        if renames:  # the saved names of the tensors that only a probe had were not seen
            kind = replace(kind, tensors=braced(merged_order([seen.memory for seen in (rich, deep, *untied)])))
        kind = replace(kind, renames=renames, fusions=fusions, unsaved=unsaved, **learn_ties(rich, kept))
        for seen in (rich, deep, *untied):
            check(kind, seen)
        # Some classes set a buffer or a padding row anew as they load, which is no matter of names.
        if any(name not in rich.saved and template_of(name) not in unsaved for name in rich.facts["misloaded"]):
            raise NoRuleError("transformers did not load what it had saved")
    except (NoRuleError, ckpttool.CkpttoolError) as error:
        kind = replace(kind, renames=(), fusions=(), refusal=str(error), is_ordered=False)
    else:
        kind = replace(learn_order(kind, rich, deep), expects=learn_expectations(kind, rich, deep))
    return replace(kind, irregular=learn_irregular(kind, (rich, deep)))


def main(saved, names):
    """With `names`, only the lines of those classes are learnt again."""
    listing = json.loads((saved / "classes.json").read_text())
    listed = [*listing["classes"], *listing["siblings"]]
    built = [name for name in listed if (saved / name / "deep/facts.json").exists()]
    lines = {json.loads(line)["name"]: line for line in Path(PATH).read_bytes().splitlines()[1:] if names}
    for kind in (learn(saved / name) for name in names or built):
        lines[kind.name] = msgspec.json.encode(replace(kind, is_sibling=kind.name in listing["siblings"]))
        if kind.refusal or kind.irregular:
            print(kind.name, kind.refusal or "", *kind.irregular, sep="; ", flush=True)
    header = {"transformers": listing["version"], "not_built": [n for n in listing["classes"] if n not in lines]}
    header["bare"] = {model_type: name for model_type, name in listing["bare"].items() if name not in lines}
    ordered = [msgspec.json.encode(header), *(lines[name] for name in listed if name in lines)]
    Path(PATH).write_bytes(b"\n".join(ordered) + b"\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
