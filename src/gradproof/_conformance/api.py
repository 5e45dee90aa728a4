"""`check_op` and `OpSpec`: turn the arguments into a plan, and run the sweep."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from gradproof._conformance import as_pytest, kernel_import, run
from gradproof._conformance.cases import Case
from gradproof._conformance.plan import KnownFailureRule, SweepPlan, plan_for_spec
from gradproof._report import GradproofError, Report
from gradproof._run import arguments
from gradproof._run.interrupts import interruptible
from gradproof._run.keywords import with_keyword_hints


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

    Example:
        >>> import torch
        >>> import gradproof as gp
        >>> spec = gp.OpSpec(
        ...     lambda x, power: x**power,
        ...     lambda make, power: (make(4, grad=False), power),
        ...     options={"power": [2, 3]},
        ...     dtypes=["float32"],
        ... )
        >>> report = gp.check_op(spec, lambda x, power: x * x, devices=["cpu"])
        >>> report.findings[0].evidence["pattern"]
        'only for power=3'
    """

    @with_keyword_hints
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
        known_failures: Mapping[str, KnownFailureRule] | None = None,
        name: str | None = None,
    ) -> None:
        self._plan = plan_for_spec(
            reference,
            samples,
            sizes=sizes,
            options=options,
            specials=special_values,
            dtypes=dtypes,
            exhaustive=exhaustive,
            known_failures=known_failures,
            name=name,
        )

    def __repr__(self) -> str:
        return f"<OpSpec {self._plan.name}>"

    def as_test(
        self, candidate: Callable[..., Any], *, devices: Iterable[str | torch.device] | None = None
    ) -> Callable[..., None]:
        """A pytest test with a case for each dtype and device: `test_softmax = spec.as_test(my_softmax)`.

        A dtype that the kernel refuses is skipped, and one with known failures is an expected failure.
        """
        plan = self._plan.overridden(devices=devices)
        return as_pytest.make_test(plan, arguments.function(candidate, "The candidate"))


@with_keyword_hints
@interruptible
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

    Example:
        >>> import torch
        >>> import gradproof as gp
        >>> def double(x):
        ...     out = torch.zeros_like(x)
        ...     whole = len(x) // 4 * 4  # the remainder is forgotten
        ...     out[:whole] = 2 * x[:whole]
        ...     return out
        >>> report = gp.check_op(lambda x: 2 * x, double, samples=[torch.arange(1.0, 9.0)], dtypes=["float32"])
        >>> report.verdict
        'fail'
        >>> report.findings[0].evidence["pattern"]
        'only when the last dimension is not a multiple of 4'
    """
    __tracebackhide__ = True
    kernel = arguments.function(candidate, "The candidate")
    plan = _plan_for(reference, samples, dtypes, devices, shadow_device)
    return run.check(plan, kernel, arguments.seed(seed), kernel_import.lines_for(kernel)).report


def for_command(
    reference: OpSpec | str,
    candidate: Any,
    name: str,
    dtypes: Sequence[str] | None,
    devices: Sequence[str] | None,
    seed: int,
    shadow_device: str | None,
    crash: tuple[dict[str, Any], str] | None,
) -> Report:
    """`check_op` for a candidate that the command has imported as `name`, such as "kernels.py:softmax".

    `crash` holds the fields of the case on which an earlier process died, and how it did. Then only that is reported.
    """
    kernel = arguments.function(candidate, name)
    plan = _plan_for(reference, None, dtypes, devices, shadow_device)
    module, _, attribute = name.rpartition(":")
    if kernel is not candidate:  # the name is that of an autograd Function
        attribute += ".apply"
    import_lines = kernel_import.lines_for_name(module, attribute)
    if crash is None:
        return run.check(plan, kernel, seed, import_lines).report
    fields, how = crash
    return run.report_crash(plan, kernel, seed, import_lines, Case.from_json(fields), how)


def _plan_for(
    reference: Callable[..., Any] | OpSpec | str,
    samples: Sequence[Any] | None,
    dtypes: Iterable[torch.dtype | str] | None,
    devices: Iterable[str | torch.device] | None,
    shadow_device: str | torch.device | None,
) -> SweepPlan:
    """The plan that the arguments of `check_op` ask for."""
    if callable(samples):
        raise GradproofError("samples= takes a list of calls. Give a function that makes inputs to gp.OpSpec.")
    if isinstance(reference, OpSpec):
        plan = reference._plan.overridden(samples, dtypes, devices)
    else:
        plan = OpSpec(reference, samples)._plan.overridden(dtypes=dtypes, devices=devices)
    return replace(plan, shadow_device=shadow_device)
