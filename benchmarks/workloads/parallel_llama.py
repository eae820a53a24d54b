"""This workload plans Llama 3 for a declared cluster, on which nothing runs."""

import runpy
import time
from pathlib import Path
from typing import Any

from monarch.parallel import Cluster, plan

import sampling
from units import dimensions

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "plan_llama.py"
CLUSTERS = {70: "128x8xH100", 405: "2048x8xH100"}


def llama(billions: int) -> dict[str, dict[str, Any]]:
    job = runpy.run_path(str(EXAMPLE))[f"llama_{billions}b"]()
    start = time.perf_counter()
    chosen = plan(on=Cluster.of(CLUSTERS[billions]), **job)
    total_s = time.perf_counter() - start
    blocks = [block for stage in chosen.stages for block in stage.blocks]
    remark = (
        f"{dimensions(chosen.strategy)}, {sum(block.recompute for block in blocks)} of "
        f"{len(blocks)} blocks recomputed, {chosen.memory / (1 << 30):.0f} GiB a GPU"
    )
    rows = {
        "llama_search": [chosen.search_seconds],
        "llama_planning": [total_s],
        "llama_plan": {"samples": [chosen.seconds], "remark": remark},
    }
    return {"ours": {f"{name}-{billions}": cell for name, cell in rows.items()}}


if __name__ == "__main__":
    sampling.main(globals())
