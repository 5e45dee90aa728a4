"""`check_gradients` on PyTorch's own operator database, as it is and with a fault planted in each backward.

Run `python -m benchmarks.op_database healthy` or `planted`; further words keep only operators whose name has one.
Each operator that is differentiable in float32 on the CPU gets up to 25 of its samples, evenly spread. A sample is
left out if plain torch gives it no gradient, or a result or gradient that is not finite.
"""

import sys
import warnings
from collections import Counter

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import gradproof as gp
from benchmarks import aims
from benchmarks.detection import fast_gradcheck, without_slow_message
from tests.cases.awkward_cases import custom

SAMPLES = 25
TORCHS_FAULTS = {"as_strided_scatter", *(f"nn.functional.max_unpool{n}d" for n in (1, 2, 3))}
"""Each is reproduced in plain torch by tests/gradients/test_torchs_faults.py."""


def calls(op):
    """Functions of the tensors that require a gradient, each with those tensors and their gradients."""
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", torch.float32, requires_grad=True))
    for sample in samples[:: -(-len(samples) // SAMPLES) or 1]:
        leaves, spec = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        places = [
            i for i, t in enumerate(leaves) if torch.is_tensor(t) and t.requires_grad and t.layout == torch.strided
        ]

        def function(*tensors, leaves=leaves, spec=spec, places=places, sample=sample):
            values = [dict(zip(places, tensors, strict=True)).get(i, leaf) for i, leaf in enumerate(leaves)]
            args, kwargs = tree_unflatten(values, spec)
            result = op.gradcheck_wrapper(op.op, *args, **kwargs)
            return result if sample.output_process_fn_grad is None else sample.output_process_fn_grad(result)

        tensors = tuple(leaves[i].detach().requires_grad_() for i in places)
        if (gradients := plain_gradients(function, tensors)) is not None:
            yield function, tensors, gradients


def plain_gradients(function, tensors):
    try:
        outputs = [t.to_dense() for t in tree_leaves(function(*tensors)) if torch.is_tensor(t) and t.requires_grad]
        found = torch.autograd.grad(outputs, tensors, [torch.randn_like(t) for t in outputs], materialize_grads=True)
    except Exception:
        return None
    found = [gradient.to_dense() for gradient in found]
    usable = (
        all(t.isfinite().all() for t in outputs + found)
        and any(t.numel() for t in outputs)
        and any(t.numel() for t in found)
    )
    return found if usable else None


def operators(words):
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db:
        if op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu"):
            name = op.full_name
            if not words or any(word in name for word in words):
                yield name, list(calls(op))


def verdict(function, tensors):
    try:
        report = gp.check_gradients(function, tensors)
    except gp.GradproofError as error:
        return "refused", str(error)
    except Exception as error:
        return "crashed", repr(error)
    return report.verdict, report.findings[0].message if report.findings else report.summary


def healthy(*words):
    counts, samples, failed = Counter(), 0, set()
    for name, found in operators(words):
        results = [verdict(function, tensors) for function, tensors, _ in found]
        worst = min(
            results,
            key=lambda result: ["crashed", "refused", "fail", "inconclusive", "pass"].index(result[0]),
            default=("no usable sample", ""),
        )
        counts[worst[0]] += 1
        failed |= {name} if worst[0] == "fail" else set()
        samples += len(results)
        if worst[0] not in ("pass", "no usable sample"):
            print(
                f"{name} (sample {results.index(worst)}): {worst[0]}: {' '.join(worst[1].split())[:260]}",
                file=sys.stderr,
                flush=True,
            )
    print(f"| Verdict on {samples:,} samples | Operators |\n| --- | --- |")
    for label in ("pass", "fail", "inconclusive", "refused", "crashed", "no usable sample"):
        print(f"| {label} | {counts[label]} |")
    aims.hold("The number of operators that crash or are refused", counts["crashed"] + counts["refused"], most=0)
    aims.hold("The number that fail with no known fault in torch", len(failed - TORCHS_FAULTS), most=0)
    aims.hold("The share of inconclusive operators", counts["inconclusive"] / counts.total(), most=0.02)


def faults(gradient):
    """For each fault, the factor for each element of a gradient, where that changes it by more than rounding."""
    live = gradient.abs() > 1e-3 * gradient.abs().max()
    element, row = torch.ones(gradient.numel()), torch.ones(gradient.shape)
    chosen = live.reshape(-1).nonzero()[:, 0]
    element[chosen[torch.randint(len(chosen), ())]] = 2
    (row[-1:] if row.ndim else row).zero_()
    factors = {
        "one element doubled": element.view(gradient.shape),
        "a 1% scale": torch.tensor(1.01),
        "the last row dropped": row,
        "the sign": torch.tensor(-1.0),
    }
    return {name: factor for name, factor in factors.items() if (live & (factor != 1)).any()}


TOOLS = {
    "gradproof": lambda function, tensors: {"pass": True, "fail": False}.get(verdict(function, tensors)[0]),
    "fast `gradcheck`": lambda function, tensors: peer(function, tensors),
    "with `atol=1e-9`": lambda function, tensors: peer(function, tensors, atol=1e-9),
}


def peer(function, tensors, **options):
    try:
        return fast_gradcheck(lambda *given: tuple(tree_leaves(function(*given))), tensors, 1, 0, wide=True, **options)
    except Exception:
        return None


def planted(*words):
    without_slow_message()
    caught, totals = Counter(), Counter()
    for name, found in operators(words):
        # The largest sample whose first gradient is more than the rounding of a zero.
        usable = [call for call in found if call[2][0].numel() and call[2][0].abs().max() > 1e-4]
        if not usable:
            continue
        function, tensors, gradients = max(usable, key=lambda call: call[1][0].numel())
        clean = {tool: check(function, tensors) for tool, check in TOOLS.items()}
        for fault, factor in faults(gradients[0]).items():
            spoil = custom(lambda x: x.view_as(x), lambda x, g, factor=factor: g.to_dense() * factor)
            totals[fault] += 1
            for tool, check in TOOLS.items():
                told = (
                    clean[tool] is True
                    and check(lambda x, *rest, f=function, s=spoil: f(s(x), *rest), tensors) is False
                )
                caught[fault, tool] += told
                if not told and tool == "gradproof":
                    print(f"{name}: missed {fault}; without it {clean[tool]}", file=sys.stderr, flush=True)
    print(f"| Fault | Planted | {' | '.join(TOOLS)} |\n|" + " --- |" * 5)
    for label, names in [*((fault, [fault]) for fault in totals), ("all", list(totals))]:
        count = sum(totals[name] for name in names)
        print(
            f"| {label} | {count:,} | "
            + " | ".join(f"{sum(caught[n, tool] for n in names) / count:.1%}" for tool in TOOLS)
            + " |"
        )
    share = sum(caught[fault, "gradproof"] for fault in totals) / totals.total()
    aims.hold("The share of planted faults that is caught", share, least=0.99)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"healthy": healthy, "planted": planted}[sys.argv[1]](*sys.argv[2:])
