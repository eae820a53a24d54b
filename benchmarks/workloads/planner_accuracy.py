"""These workloads plan published runs for declared clusters, on which nothing runs."""

import dataclasses
import statistics
import time
from typing import Any

from monarch.parallel import Plan, Strategy, plan

import sampling
from published_runs import FITTED_ON, PAIRS, RUNS, Run
from units import digits, dimensions

Rows = dict[str, dict[str, Any]]
CHOSEN = {405: "Llama 3 405B on 16,384", 671: "DeepSeek-V3 on 256"}


def published_plan(run: Run) -> tuple[Plan, bool]:
    """Returns the prediction for a run's own plan, and whether that is predicted to fit."""
    job = run.job()
    try:
        return plan(**job), True
    except ValueError as error:
        if not str(error).startswith("no plan fits"):
            raise
    devices = [dataclasses.replace(each, memory=1.5 * each.memory) for each in run.cluster.devices]
    return plan(**job | {"on": dataclasses.replace(run.cluster, devices=devices)}), False


def published() -> Rows:
    rows: dict[str, Any] = {}
    ratios, too_large = {}, 0
    for number, run in enumerate(RUNS):
        made, fits = published_plan(run)
        ratios[run.name] = made.seconds / run.seconds
        too_large += not fits
        remark = f"{digits(ratios[run.name])}x the {digits(run.seconds)} s of {run.source}"
        remark += "" if fits else f"; would not fit, with {made.memory / 2**30:.0f} GiB"
        rows[f"published_run-{number}"] = {"samples": [made.seconds], "remark": remark}
    errors = [abs(ratios[run.name] - 1) for run in RUNS if run.source not in FITTED_ON]
    rows["published_error"] = [statistics.median(errors)]
    rows["published_ratios"] = [statistics.median(abs(ratios[a] / ratios[b] - 1) for a, b in PAIRS)]
    rows["published_misfits"] = [too_large / len(RUNS)]
    return {"ours": rows}


def chosen(billions: int) -> Rows:
    run = next(each for each in RUNS if each.name == CHOSEN[billions])
    theirs, _ = published_plan(run)  # which also does the imports
    job = run.job(Strategy.auto())
    start = time.perf_counter()
    ours = plan(**job)
    total_s = time.perf_counter() - start
    remark = f"{dimensions(ours.strategy)}, {ours.memory / 2**30:.0f} GiB a GPU"
    rows = {
        "chosen_planning": [total_s],
        "chosen_against_plan": {"samples": [ours.seconds / theirs.seconds], "remark": remark},
        "chosen_against_time": [ours.seconds / run.seconds],
    }
    return {"ours": {f"{name}-{billions}": cell for name, cell in rows.items()}}


if __name__ == "__main__":
    sampling.main(globals())
