"""The whole scoreboard: `python -m benchmarks`. Each table comes from a fresh process, and all take about an hour."""

import subprocess
import sys

TABLES = {
    "Finding wrong gradients": ["detection"],
    "Cost of a gradient check": ["cost"],
    "PyTorch's operator database": ["op_database", "healthy"],
    "The same, with planted faults": ["op_database", "planted"],
    "Architectures from transformers": ["architectures"],
    "Sweeping an operator": ["sweeps"],
    "Embedding bag": ["embedding_bag"],
    "Comparing two models": ["comparison"],
    "Recording": ["recording"],
    "Recording a distributed run": ["distributed"],
    "Explaining": ["explanation"],
    "Starting the command": ["startup"],
}


def main():
    failed = []
    for title, (module, *words) in TABLES.items():
        print(f"\n## {title}\n", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *words], check=False).returncode:
            failed.append(title)
    if failed:
        sys.exit(f"These did not finish: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
