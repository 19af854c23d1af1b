"""Makes the matrix in docs/families.md from the cases of the conformance tests. `python -m tests.matrix` writes it."""

import re
import tempfile
from enum import IntEnum
from pathlib import Path

import ckpttool
from ckpttool.mapping.catalog import builtin
from ckpttool.mapping.torchtitan.table import adapters_for
from tests.conformance import test_cross, test_dcp, test_hf, test_megatron_start, test_torchtitan, test_trainer
from tests.conformance import test_megatron_families as frontier
from tests.corpus import ROOT, case, config_file

PAGE = ROOT / "docs" / "families.md"
TABLE = re.compile(r"(?<=<!-- python -m tests\.matrix -->\n\n)(\|.*\n)+")
FRAMEWORKS = ("hf", "dcp", "deepspeed", "megatron", "nanotron", "torchtitan")
FAMILIES = builtin().families


class How(IntEnum):
    """The judges, from the weakest to the strongest. The page says what each means."""

    TENSORS = 1
    LOGITS = 2
    STEP = 3
    RESUME = 4


def framework_of(source):
    return "torchtitan" if "torchtitan" in source.name else source.name.partition("/")[0]


def corpus_models(scratch):
    """Returns, for each case of the corpus that transformers judges, its family and the options that it needs."""
    by_class, found = {f"the model is a {family.model_class}": name for name, family in FAMILIES.items()}, {}
    for source in test_hf.EXPORTED:
        options = {"config": config_file(source, scratch)} if source.name.startswith(("dcp/", "deepspeed/")) else {}
        report = ckpttool.convert(source.checkpoint, scratch / "out", "hf", dry_run=True, **options)
        found[source.name] = next(by_class[line] for line in report.assumptions if line in by_class)
    return found


def judged(family_of):
    """Yields a family, the source's framework, the target's, and the judge, for each conversion that is judged."""
    for name, family in family_of.items():
        yield family, framework_of(case(name)), "hf", How.LOGITS
    for name, _ in test_megatron_start.JOBS:
        yield family_of[name], framework_of(case(name)), "megatron", How.LOGITS
    for name in (*frontier.TRAINED, *frontier.ALSO_OF_BRIDGE):
        yield frontier.model_type_of(name), "hf", "megatron", How.LOGITS
        yield frontier.model_type_of(name), "megatron", "hf", How.LOGITS
    for name in frontier.TRAINED:
        yield frontier.model_type_of(name), "megatron", "megatron", How.RESUME
    for pair in test_cross.PAIRS:
        yield pair.family, pair.source, pair.target, How.RESUME
    for model, source, target in test_trainer.MOVES:
        options = dict(option.split("=") for option in test_trainer.MODELS[model].split())
        yield options.get("model_type", "llama"), source, target, How.RESUME
    for source in test_dcp.TITAN_CASES.values():
        yield family_of[source.name], "torchtitan", "torchtitan", How.RESUME
    for name in (name.partition("/")[2] for name in test_torchtitan.CASES):
        yield name, "torchtitan", "torchtitan", How.STEP
        yield name, "hf", "hf", How.TENSORS


def is_refused(family, framework, sample, scratch):
    """Only the frameworks with models of their own refuse any."""
    if framework not in ("megatron", "nanotron", "torchtitan"):
        return False
    if family not in FAMILIES:
        return not (framework == "torchtitan" and adapters_for({"model_type": family}))
    if sample is None:
        return framework == "nanotron" and bool(FAMILIES[family].blocks)
    try:
        ckpttool.convert(sample, scratch / "out", framework, dry_run=True, weights_only=True, allow_loss="all")
    except (ckpttool.UnsupportedError, ckpttool.UsageError):
        return True
    return False


def matrix(scratch):
    family_of, best = corpus_models(scratch), {}
    for family, source, target, how in judged(family_of):
        for cell in ((family, target, "to"), (family, source, "from")):
            best[cell] = max(how, best.get(cell, how))
    records_model = [name for name in family_of if name.startswith(("megatron/", "nanotron/"))]
    in_order = [*records_model, *(name for name in family_of if name.startswith("hf/"))]
    samples = {family_of[name]: case(name).checkpoint for name in in_order}
    samples |= {
        frontier.model_type_of(name): frontier.FAMILIES / name / "model"
        for name in (*frontier.TRAINED, *frontier.ALSO_OF_BRIDGE)
    }

    def cell(family, framework):
        ways = [best.get((family, framework, way)) for way in ("to", "from")]
        if any(ways):
            return " / ".join(dict.fromkeys(how.name.lower() if how else "-" for how in ways))
        return "no" if is_refused(family, framework, samples.get(family), scratch) else "-"

    rows = [["`model_type`", *(f"`{name}`" for name in FRAMEWORKS)], ["---"] * (1 + len(FRAMEWORKS))]
    for family in dict.fromkeys([*FAMILIES, *(family for family, _, _ in best)]):
        rows.append([f"`{family}`", *(cell(family, framework) for framework in FRAMEWORKS)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        PAGE.write_text(TABLE.sub(matrix(Path(folder)), PAGE.read_text()))
