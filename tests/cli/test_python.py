"""In Python, an error names keywords, and a report prints as its command does."""

import inspect
import pickle

import pytest

import ckpttool
from ckpttool.cli.keywords import in_keywords, options
from ckpttool.operations.runs.save_state import CheckOptions
from ckpttool.operations.write.options import WriteOptions


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("To accept that, add --allow-loss vocab.", 'To accept that, add allow_loss="vocab".'),
        ("--weights-only leaves it out, or --dp 4", "weights_only=True leaves it out, or dp=4"),
        ("--like holds another model; give --config FILE", "`like` holds another model; give config=FILE"),
        ("add --merge-lora --base PATH", "add merge_lora=True base=PATH"),
        ("--set mtp=false, or --set lr=X", 'settings={"mtp": False}, or settings={"lr": X}'),
        ("--set nothing does not apply", 'settings["nothing"] does not apply'),
        ("use --to hf, with --dtype bfloat16", 'use to="hf", with dtype="bfloat16"'),
        ("--part and --from", "`parts` and `copies`"),
        ("the job's --load, in models--org--dp/--like/x", "the job's --load, in models--org--dp/--like/x"),
    ],
)
def test_each_kind_of_option_is_reworded(message, expected):
    assert in_keywords(message) == expected


def test_every_option_has_a_keyword_of_its_name():
    functions = filter(inspect.isfunction, (getattr(ckpttool, name) for name in ckpttool.__all__))
    keywords = {name for function in functions for name in inspect.signature(function).parameters}
    keywords |= {*WriteOptions.__annotations__, *CheckOptions.__annotations__}
    assert {option.name for option in options().values()} - keywords == set()


def test_python_has_keywords_where_the_command_has_flags(examples, run):
    with pytest.raises(ckpttool.UsageError, match=r'allow_loss="vocab" accepts that.* config=FILE') as caught:
        ckpttool.convert("llama", "out", "hf", resize_vocab=3)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert "--allow-loss vocab accepts" in run("convert", "llama", "out", "--to", "hf", "--resize-vocab", 3).stderr
    with pytest.raises(ckpttool.UsageError, match="`poll` must be"):
        next(ckpttool.watch("run", poll=0))
    assert pickle.loads(pickle.dumps(ckpttool.verify)) is ckpttool.verify


REPORTS = {
    "inspect zero --tensors": lambda: ckpttool.inspect("zero", tensors=True),
    "verify finetune": lambda: ckpttool.verify("finetune"),
    "verify crashed --all --quick": lambda: ckpttool.verify_all("crashed", quick=True),
    "verify zero --wait 0": lambda: ckpttool.verify_when_done("zero", 0),
    "repair crashed/global_step5": lambda: ckpttool.repair("crashed/global_step5"),
    "diff zero trainer": lambda: ckpttool.diff("zero", "trainer"),
    "convert run {} --to dcp --lr 0.1": lambda: ckpttool.convert("run", "b", "dcp", lr=0.1),
    "latest crashed": lambda: ckpttool.latest("crashed"),
    "prepare crashed work": lambda: ckpttool.prepare("crashed", "work"),
    "diagnose spoiled": lambda: ckpttool.diagnose("spoiled"),
    "prune crashed --keep 2": lambda: ckpttool.prune("crashed", 2),
    "interval --mtbf 3h --pause 1m": lambda: ckpttool.interval(mtbf="3h", pause="1m"),
}


def test_a_report_prints_as_its_command_does(examples, run, capsys):
    for line, call in REPORTS.items():
        print(call())
        assert capsys.readouterr().out == run(*line.format("a").split()).stdout.replace("Wrote a:", "Wrote b:"), line
