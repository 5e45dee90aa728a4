"""How long `gradproof --help` takes, beside Python alone and `import torch`. Run `python -m benchmarks.startup`."""

import statistics
import subprocess
import sys
import time

COMMANDS = {
    "`gradproof --help`": ["-m", "gradproof", "--help"],
    "Python alone": ["-c", ""],
    "`import torch`": ["-c", "import torch"],
}


def seconds(words):
    start = time.perf_counter()
    subprocess.run([sys.executable, *words], check=True, capture_output=True)
    return time.perf_counter() - start


def main():
    print("| Command | Median of 7 |\n| --- | --- |")
    for name, words in COMMANDS.items():
        print(f"| {name} | {statistics.median(seconds(words) for _ in range(7)):.2f} s |")


if __name__ == "__main__":
    main()
