"""Measures what `diagnose` catches in real runs, and prints the tables of `docs/faults.md`.

    python -m scripts.fault_table FOLDER

It needs the frameworks that `scripts/test` installs. A FOLDER that has the runs already is only diagnosed again.
"""

import shutil
import sys
from pathlib import Path

import ckpttool
from tests.live_faults import FAULTS, HEALTHY, LAUNCHERS, SLOTS, Trial, faults_in, moved_runs, train

BITS, DELAYS, TRIES = (31, *range(30, 22, -1), 22, 12), (0, 3), 2
FLIPS = [(slot, bit, delay) for slot in SLOTS for bit in BITS for delay in DELAYS for _ in range(TRIES)]
NAMES = {31: "31, the sign", 30: "30, the exponent's highest", 23: "23, its lowest", 22: "22, the mantissa's highest"}


def table(head: list[str], rows: list[list[str]]) -> None:
    print("", *(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)), sep="\n")


def main(folder: Path) -> None:
    caught, named, healthy = {flip: [] for flip in FLIPS}, {label: {} for label in FAULTS}, []
    for seed, framework in enumerate(LAUNCHERS):
        kinds, own = faults_in(framework), folder / framework
        flips = [dict(zip(("slot", "bit", "delay"), flip, strict=True)) for flip in FLIPS]
        faults = [{"kind": "flip", "seed": 1000 * seed + number, **flip} for number, flip in enumerate(flips)]
        if not own.exists():
            train(framework, own, HEALTHY[framework], [*faults, *(fault for fault, _ in kinds.values())])
        for summaries in list(own.rglob(".ckpttool-diagnosis")):
            shutil.rmtree(summaries)
        trial = Trial(own / "trial")
        for number, flip in enumerate(FLIPS):
            caught[flip].append(trial.diagnosed(number).last_healthy_step == 20)
        for number, (label, (_, code)) in enumerate(kinds.items(), len(FLIPS)):
            codes = [finding.code for finding in trial.diagnosed(number).findings]
            named[label][framework] = "named" if code in codes else "caught" if codes else "missed"
        healthy += [[run] for run in own.glob("healthy-*/run")] + [[own / "trial/run", own / "trial/last"]]
        shutil.rmtree(own / "moved", ignore_errors=True)
        healthy += moved_runs(framework, own / "trial", own / "moved")

    def share(slot: str, bit: int) -> str:
        return " / ".join(f"{sum(found := caught[slot, bit, delay]) / len(found):.0%}" for delay in DELAYS)

    table(["Fault", *LAUNCHERS], [[label, *(own.get(name, "-") for name in LAUNCHERS)] for label, own in named.items()])
    table(["Bit", *SLOTS], [[NAMES.get(bit, str(bit)), *(share(slot, bit) for slot in SLOTS)] for bit in BITS])
    alarms = [run for run in healthy if not ckpttool.diagnose(run)]
    print(f"\n{len(alarms)} false alarms in {len(healthy)} healthy runs", *alarms, sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve()) if len(sys.argv) == 2 else sys.exit(__doc__)
