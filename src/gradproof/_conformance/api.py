"""`check_op` and `OpSpec`: validate the call, guard the user's state, and run the sweep."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from gradproof._conformance import grid, run, script
from gradproof._conformance.cases import Case
from gradproof._conformance.plan import Known, Plan
from gradproof._numerics import measures
from gradproof._report import GradproofError, Report
from gradproof._run import arguments


class OpSpec:
    """An operator's reference, with the inputs on which a kernel must agree with it.

    Args:
        reference: A function, or a name from the catalogue, which brings its own inputs.
        samples: A list of calls, as for `check_op`, or a function `(make, **sizes, **options)` that returns one.
            `make(*shape)` makes a tensor in the case's dtype. The function may return None to skip a case.
        sizes: For the function: the usual value of each size. Each is varied from 0 to thousands.
        options: For the function: the values of each option, the usual one first.
        special_values: For the function: values such as 0, infinity and NaN that `make` mixes in.
        dtypes: The dtypes to try, unless `check_op` is given some.
        exhaustive: Also compare every entry of the Jacobian, on a small input for each option.
        known_failures: Maps a reason to the cases that it excuses: a dict such as `{"dtype": torch.float16}`, whose
            values may be lists, or a function of such a dict. Those failures are notes.
        name: What reports call the operator.
    """

    def __init__(
        self,
        reference: Callable[..., Any] | str,
        samples: Sequence[Any] | Callable[..., Any] | None = None,
        *,
        sizes: Mapping[str, int] | None = None,
        options: Mapping[str, Sequence[Any]] | None = None,
        special_values: Sequence[float] | None = None,
        dtypes: Iterable[torch.dtype | str] | None = None,
        exhaustive: bool = False,
        known_failures: Mapping[str, Known] | None = None,
        name: str | None = None,
    ) -> None:
        self._plan = Plan.of(
            reference, samples, sizes, options, special_values, dtypes, exhaustive, known_failures, name
        )

    def __repr__(self) -> str:
        return f"<OpSpec {self._plan.name}>"

    def as_test(
        self, candidate: Callable[..., Any], *, devices: Iterable[str | torch.device] | None = None
    ) -> Callable[..., None]:
        """A pytest test with a case for each dtype and device: `test_softmax = spec.as_test(my_softmax)`.

        A dtype that the kernel refuses is skipped, and one with known failures is an expected failure.
        """
        try:
            import pytest
        except ImportError as error:
            raise GradproofError("as_test needs pytest. Install it with: pip install pytest") from error
        plan, kernel = self._plan.on(None, None, devices), arguments.function(candidate, "The candidate")
        origin = script.origin(kernel)

        def test(dtype: torch.dtype, device: str) -> None:
            __tracebackhide__ = True
            report, known = run.check_with_known(plan.narrowed(dtype, device), kernel, arguments.seed(0), origin)
            totals = {key: sum(cell[key] for cell in report.grid) for key in ("passed", "unsupported")}
            if report.verdict != "fail" and known:
                pytest.xfail(" ".join(grid.known_notes(known)))
            # Only where another dtype is taken: a kernel that refuses everything must not be skipped throughout.
            if (
                report.verdict != "fail"
                and totals["unsupported"]
                and not totals["passed"]
                and run.takes_any(plan, kernel)
            ):
                pytest.skip(f"the kernel does not support {measures.dtype_name(dtype)} on {device}")
            report.raise_if_failed()

        pairs = [(dtype, device) for device in plan.all_devices() for dtype in plan.all_dtypes()]
        ids = [f"{measures.dtype_name(dtype)}-{device}" for dtype, device in pairs]
        return pytest.mark.parametrize(("dtype", "device"), pairs, ids=ids)(test)


def check_op(
    reference: Callable[..., Any] | OpSpec | str,
    candidate: Callable[..., Any],
    *,
    samples: Sequence[Any] | None = None,
    dtypes: Iterable[torch.dtype | str] | None = None,
    devices: Iterable[str | torch.device] | None = None,
    seed: int = 0,
    shadow_device: str | torch.device | None = None,
) -> Report:
    """Hold a kernel's values and gradients to a reference, over dtypes, layouts, sizes, options and devices.

    There is no tolerance to choose. What the kernel refuses with an error is listed as unsupported. A failure is
    shrunk and described, and its evidence has a "script" that reproduces it.

    Args:
        reference: A name from the catalogue, an `OpSpec`, or a function together with `samples`.
        candidate: The kernel. It takes the reference's arguments.
        samples: Calls to start from, each a tuple of arguments or `(args, kwargs)`. Their layouts, dtypes and sizes
            are varied, within their range of values. Tensors that require a gradient have it checked.
        dtypes: The dtypes to try. By default all four floating-point ones.
        devices: The devices to try. By default the samples' own, or else the CPU and a GPU if there is one.
        seed: Seeds the inputs.
        shadow_device: "cpu" runs the float64 shadow there while the kernel stays on its own device. That is the default
            where the device has no float64.

    Returns:
        A report that is true only on a pass, with a `grid` of the cases.

    Raises:
        GradproofError: An argument is invalid, or the reference raises on a sample.
    """
    __tracebackhide__ = True
    kernel = arguments.function(candidate, "The candidate")
    plan = replace(_plan_of(reference, samples, dtypes, devices), shadow_device=shadow_device)
    return run.check(plan, kernel, arguments.seed(seed), script.origin(kernel))


def for_command(
    reference: OpSpec | str,
    candidate: Any,
    name: str,
    dtypes: Any,
    devices: Any,
    seed: int,
    shadow_device: str | None,
    crash: tuple[dict[str, Any], str] | None,
) -> Report:
    """`check_op` for a candidate that scripts import as `name`. Given a crash, it only reports that."""
    kernel, plan = arguments.function(candidate, name), _plan_of(reference, None, dtypes, devices)
    plan = replace(plan, shadow_device=shadow_device)
    where, _, attribute = name.rpartition(":")
    origin = script.importing(where, attribute + ".apply" * (kernel is not candidate))
    if crash is None:
        return run.check(plan, kernel, seed, origin)
    case = Case(**{key: tuple(value) if isinstance(value, list) else value for key, value in crash[0].items()})  # type: ignore[arg-type]
    return run.crashed(plan, kernel, seed, origin, case, crash[1])


def _plan_of(reference: Any, samples: Any, dtypes: Any, devices: Any) -> Plan:
    """The plan that the arguments of `check_op` ask for."""
    if callable(samples):
        raise GradproofError("samples= takes a list of calls. Give a function that makes inputs to gp.OpSpec.")
    if isinstance(reference, OpSpec):
        return reference._plan.on(samples, dtypes, devices)
    return OpSpec(reference, samples)._plan.on(None, dtypes, devices)
