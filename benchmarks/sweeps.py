"""How long a default sweep of each catalogue operator takes on torch's own kernel, and what it finds.

Run `python -m benchmarks.sweeps`. The time includes shrinking and describing what fails.
"""

import time

import gradproof as gp
from tests.cases.torch_operators import OPERATORS


def main():
    print("| Operator | Cases | Seconds | Verdict |\n| --- | --- | --- | --- |")
    for name, kernel in (OPERATORS | {"weighted_embedding_bag": gp.ops.embedding_bag}).items():
        start = time.perf_counter()
        report = gp.check_op(name, kernel, devices=["cpu"])
        seconds = time.perf_counter() - start
        cases = sum(cell["passed"] + cell["failed"] for cell in report.grid if cell["varied"] != "gradients")
        print(f"| `{name}` | {cases} | {seconds:.1f} | {report.verdict} |", flush=True)


if __name__ == "__main__":
    main()
