"""Runs Kestrel and its peers in turns, and prints their times and Kestrel's targets as Markdown."""

import argparse
import json
import re
import shlex
import sys
from dataclasses import asdict
from pathlib import Path

from . import machine, report
from .options import Options
from .results import Table
from .suites import LIMIT_PROBE, SUITES
from .targets import judge


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for the random shapes and the inputs")
    parser.add_argument("--data", type=Path, metavar="MNIST_DIR", help="default: the cache, downloading if it must")
    parser.add_argument("--models", type=Path, default=Options.models, metavar="DIR", help="default: %(default)s")
    parser.add_argument("--quick", action="store_true", help="short turns, short epochs and fewer shapes")
    parser.add_argument("--only", default="", metavar="REGEX", help="run only the rows whose names match")
    parser.add_argument("--fma-limit", type=float, metavar="GFLOPS", help="of one core (default: an estimate)")
    parser.add_argument("--chart", type=Path, metavar="FILE.png", help="draw inference at batch 1, and training")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args()
    if unknown := [suite for suite in arguments.suites if suite not in SUITES]:
        parser.error(f"no suite is named {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if arguments.data and not arguments.data.is_dir():
        parser.error(f"--data: {arguments.data} is not a folder")
    for path in filter(None, (arguments.chart, arguments.json)):
        if not path.parent.is_dir():
            parser.error(f"cannot write {path}: {path.parent} is not a folder")
    try:
        re.compile(arguments.only)
    except re.error as error:
        parser.error(f"--only: {error}")
    return arguments


def main() -> int:
    arguments = parse()
    options = Options(arguments.seed, arguments.data, arguments.quick, arguments.only, arguments.models)
    facts = {"Command": shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]])} | machine.describe()
    tables: dict[str, Table] = {}
    failed = False
    for job in (job for suite in arguments.suites or SUITES for job in SUITES[suite]):
        if obstacle := job.obstacle(options):
            facts[f"Skipped {job.key}"] = obstacle
            continue
        facts |= {"GPU": machine.gpu()} if job.gpu else {}
        print(f"measuring {job.key}", file=sys.stderr)
        table = job.run(options)
        if table is None:
            facts[f"FAILED {job.key}"], failed = "its targets are not judged; see standard error", True
        elif table.rows:
            tables[job.key] = table
    if not tables and not failed:
        print("no row was measured; check the suites and --only", file=sys.stderr)
        failed = True

    limit = arguments.fma_limit
    if limit is None and any(table.ratios and not table.on_gpu for table in tables.values()):
        limit = report.estimate_limit(filter(None, [LIMIT_PROBE.run(options), *tables.values()]))
    if limit:
        source = "as given" if arguments.fma_limit else "an estimate: the best rate seen on large dense work"
        facts["FMA limit"] = f"{limit:.0f} GFLOP/s a core, {source}"

    verdicts = list(judge(tables))
    print(report.setting(facts), *(report.measurements(table, limit) for table in tables.values()), sep="\n")
    if verdicts:
        print(report.targets(verdicts, partial=options.quick or bool(options.only)))
    if arguments.json:
        results = {
            "setting": facts,
            "tables": {key: asdict(table) for key, table in tables.items()},
            "targets": [verdict._asdict() for verdict in verdicts],
        }
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    if arguments.chart:
        from .chart import draw  # needs Matplotlib

        draw(tables, facts, arguments.chart)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
