"""The whole scoreboard: `python -m benchmarks`. Each table comes from a fresh process, and the misses come last."""

import os
import subprocess
import sys
import time

from benchmarks import aims

TIMED = {
    "Cost of a gradient check": ["cost"],
    "Memory": ["scaling"],
    "Sweeping an operator": ["sweeps"],
    "Embedding bag": ["embedding_bag"],
    "Comparing two models": ["comparison"],
    "Cost of comparing with ONNX": ["shipping", "cost"],
    "Recording": ["recording"],
    "Recording a distributed run": ["distributed"],
    "Cost of checking invariants": ["invariants", "cost"],
    "Watching a run": ["watching"],
    "Explaining": ["explanation"],
    "Starting the command": ["startup"],
}
COUNTED = {
    "Finding wrong gradients": ["detection"],
    "PyTorch's operator database": ["op_database", "healthy"],
    "The same, with planted faults": ["op_database", "planted"],
    "Invariants, on the cases and across transformers": ["invariants", "cases", "sweep"],
    "Faults in what is shipped": ["shipping", "score"],
    "Architectures from transformers": ["architectures"],
}
"""These get one thread: their tensors are small, and their sums then have the same order on any number of cores."""


def main():
    failed, misses = [], []
    for title, (module, *words) in (TIMED | COUNTED).items():
        print(f"\n## {title}\n", flush=True)
        command, start = [sys.executable, "-u", "-m", f"benchmarks.{module}", *words], time.perf_counter()
        environment = os.environ | ({"OMP_NUM_THREADS": "1"} if title in COUNTED else {})
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
            for line in process.stdout:
                print(line, end="", flush=True)
                if line.startswith(aims.PREFIX):
                    misses.append(f"- {line.removeprefix(aims.PREFIX).strip()}")
        print(f"\nThis took {(time.perf_counter() - start) / 60:.1f} minutes.")
        if process.returncode:
            failed.append(title)
    misses += [f"- {title}: it did not finish." for title in failed]
    print("\n## What falls short\n", *(misses or ["Nothing."]), sep="\n")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
