"""Kills, evicts and damages real training runs, and compares each with an unbroken one."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import print_header, print_row
from tests.faults import HARMS, KINDS, run_trials
from tests.tiny import make_bert, make_decoder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    def rounds(generator, tally):
        while sum(tally[kind] for kind in KINDS) < options.faults:
            rarest = sorted(KINDS, key=lambda kind: (tally[kind], generator.random()))[:10]
            # A run has nothing left to break once it is delivering.
            yield sorted(generator.sample(rarest, 5), key=lambda kind: kind.endswith("delivering"))

    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        models = {"bert": make_bert(root / "bert"), "decoder": make_decoder(root / "decoder")}
        tally = run_trials(root, models, rounds, options.seed)
    print_header("What", "Count")
    print_row("faults", sum(tally[kind] for kind in KINDS))
    for name in [*KINDS, "runs", *HARMS]:
        print_row(name, tally[name])
    sys.exit(any(tally[harm] for harm in HARMS))


if __name__ == "__main__":
    main()
