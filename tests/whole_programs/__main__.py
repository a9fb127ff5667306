"""Checks random whole programs against finite differences, and prints those that fail."""

import argparse
import sys
from collections import Counter

from .campaign import campaign


def main() -> int:
    parser = argparse.ArgumentParser("python -m tests.whole_programs", description=__doc__)
    parser.add_argument("first", metavar="FROM", type=int, help="the first seed")
    parser.add_argument("count", metavar="COUNT", type=int, help="how many programs")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--shrink", type=int, default=20, metavar="N", help="how many failures to shrink and print")
    parser.add_argument("--second", action="store_true", help="second derivatives, of those that allow them")
    options = parser.parse_args()

    kinds = {outcome: Counter() for outcome in ("right", "refused", "skipped", "false alarm", "wrong")}
    failures = 0
    for program, verdict in campaign(
        range(options.first, options.first + options.count), options.device, options.shrink, options.second
    ):
        kinds[verdict.outcome][verdict.kind] += 1
        if verdict.is_failure:
            failures += 1
            report = f"{verdict.outcome} ({verdict.kind}): {verdict.detail}"
            short = f"seed {program.seed}, {program.mode}: {report.splitlines()[0][:150]}"
            print(f"{program}{report}\n" if failures <= options.shrink else short, flush=True)
    for outcome, counts in kinds.items():
        print(f"{counts.total():7} {outcome}")
        for kind, count in counts.most_common():
            if kind:
                print(f"{count:11} {kind}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
