"""Time a sweep of all ops in one dtype on the CPU, and of a tenth of it.

    python sweep.py [DTYPE] [--json FILE]

Both use two workers. Memory is the peak of all the sweep's processes together. The exit status is
0 when the whole takes under five minutes, and neither time nor memory grows faster than the job.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

MAX_SECONDS = 300


def measure(dtype, shard, folder):
    options = ["--dtypes", dtype, "--shard", shard, "--workers", "2", "--json"]
    file, start, peak = Path(folder, "result.json"), time.monotonic(), 0
    with file.open("w") as output:
        command = [sys.executable, "-m", "closecall", "sweep", *options]
        process = psutil.Popen(command, stdout=output, cwd=folder, stdin=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = (process, *process.children(recursive=True))
                peak = max(peak, sum(each.memory_info().rss for each in family))
            time.sleep(0.2)
    seconds, result = time.monotonic() - start, json.loads(file.read_text())
    kinds = Counter(entry["kind"] for entry in result["failures"] + result["passed"])
    print(f"shard {shard}: {kinds.total():,} samples, {seconds:.0f} s, {peak / 1e9:.1f} GB")
    print(f"  {dict(kinds.most_common())}; {len(result['left_out'])} left out")
    return kinds.total(), seconds, peak


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("dtype", nargs="?", default="float32")
    parser.add_argument("--json", type=Path, metavar="FILE", help="keep the whole sweep's result")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tenth, whole = (measure(options.dtype, shard, folder) for shard in ("1/10", "1/1"))
        if options.json:
            options.json.write_bytes(Path(folder, "result.json").read_bytes())
    job, seconds, memory = (large / small for large, small in zip(whole, tenth, strict=True))
    is_met = whole[1] < MAX_SECONDS and max(seconds, memory) <= job
    growth = f"{job:.1f} times the samples, {seconds:.1f} the time, {memory:.1f} the memory"
    print(f"sweep: {growth}: {'PASS' if is_met else 'FAIL'}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
