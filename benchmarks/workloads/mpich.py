"""The all-reduces on MPICH."""

import subprocess
import tempfile
from pathlib import Path

import sampling
import tasks
from sampling import Samples

SOURCE = Path(__file__).with_name("mpi_all_reduce.c")
PROGRAM = Path(tempfile.gettempdir()) / "mpi_all_reduce"


def all_reduce(ranks: int) -> dict[str, dict[str, Samples]]:
    subprocess.run(["mpicc", "-O2", "-o", PROGRAM, SOURCE], check=True)
    launch = ["mpiexec", "-hosts", "127.0.0.1", "-bind-to", "core", "-n", str(ranks), str(PROGRAM)]
    rows = {}
    for name, shape in tasks.ALL_REDUCES.items():
        arguments = map(str, (*shape, sampling.WARM_UP_S, sampling.MEASURE_S))
        output = subprocess.check_output([*launch, *arguments])
        rows[f"all_reduce_{name}-{ranks}"] = list(map(float, output.split()))
    return {"mpich": rows}


if __name__ == "__main__":
    sampling.main(globals())
