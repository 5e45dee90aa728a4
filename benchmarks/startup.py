"""How long `gradproof --help` takes, beside Python alone and `import torch`. Run `python -m benchmarks.startup`."""

import statistics
import subprocess
import sys
import time

from benchmarks import aims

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
        median = statistics.median(seconds(words) for _ in range(7))
        print(f"| {name} | {median:.2f} s |")
        if "--help" in words:
            aims.hold(f"{name}, in seconds,", median, most=0.5)


if __name__ == "__main__":
    main()
