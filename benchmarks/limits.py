"""What this machine's cores can do at best."""

import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.versus_llama_cpp import THREADS


class Limits(NamedTuple):
    bytes_per_second: float
    flops: float

    def __str__(self) -> str:
        return (
            f"{THREADS} threads read {self.bytes_per_second / 1e9:.1f} GB/s, and compute {self.flops / 1e9:.0f} GFLOP/s"
        )


def measure_limits() -> Limits:
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_suffix(".cpp"), Path(folder, "limits")
        subprocess.run(["c++", "-std=c++17", "-O2", "-march=native", "-pthread", source, "-o", program], check=True)
        return Limits(*map(float, subprocess.check_output([program, str(THREADS)]).split()))
