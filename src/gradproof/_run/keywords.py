"""Says what to pass instead of a keyword that a check does not take, such as one from `gradcheck` or Captum."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import NamedTuple, ParamSpec, TypeVar

from gradproof._report import GradproofError, closest

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_LIKE_A_TYPO = 0.75
"""How alike two keywords must be, from 0 to 1, for one to be suggested for the other."""


class UnknownKeywordError(GradproofError, TypeError):
    """It is a `TypeError` too, as Python itself would raise."""


class _Hint(NamedTuple):
    """What to do about some keywords. With a `check`, the advice holds only for that one."""

    keywords: tuple[str, ...]
    advice: str
    check: str | None = None


_TOLERANCES = ("atol", "rtol", "tol", "tolerance", "eps", "nondet_tol")

# Of several hints for one keyword, the first that holds for the check is given.
_HINTS = [
    _Hint(_TOLERANCES, "Pass tolerance=, the share by which the attributions may fail to add up.", "explain"),
    _Hint(
        _TOLERANCES, "Leave it out: what rounding explains is measured. To demand equal bits, pass exact=True.", "diff"
    ),
    _Hint(("eps",), "Leave it out: the step of the finite differences is chosen for you.", "check_gradients"),
    _Hint(("nondet_tol",), "Leave it out: random draws are replayed, and rounding is measured."),
    _Hint(
        _TOLERANCES,
        "Leave it out: the check measures how much error rounding explains, and report.resolution says how fine it "
        "was.",
    ),
    # torch.autograd.gradcheck and gradgradcheck
    _Hint(("func", "forward_func"), "Pass the function or the module as the first argument."),
    _Hint(("raise_exception",), "The check returns a report. Use `assert report`, or report.raise_if_failed()."),
    _Hint(("fast_mode",), "Fast is the default. For fast_mode=False, pass exhaustive=True.", "check_gradients"),
    _Hint(("check_forward_ad",), "Pass forward_mode=True.", "check_gradients"),
    _Hint(("check_rev_over_rev",), "Pass order=2.", "check_gradients"),
    _Hint(
        ("check_fwd_over_rev",),
        "There is no such check. order=2 checks the double backward, and forward_mode=True the forward mode.",
        "check_gradients",
    ),
    _Hint(("check_backward_ad",), "Leave it out: the backward is always checked.", "check_gradients"),
    _Hint(("check_undefined_grad",), "Leave it out: every custom backward is checked for that.", "check_gradients"),
    _Hint(("check_grad_dtypes",), "Leave it out: autograd casts each gradient to the dtype of its tensor."),
    _Hint(("check_batched_grad", "check_batched_forward_grad"), "Leave it out: gradients under vmap are not checked."),
    _Hint(
        ("grad_outputs",),
        "Leave it out: they are drawn at random. For your own, check a function that returns (output * yours).sum().",
        "check_gradients",
    ),
    _Hint(
        ("gen_non_contig_grad_outputs",),
        "Leave it out: every custom backward also gets a gradient that is not contiguous.",
        "check_gradients",
    ),
    _Hint(("masked",), "Leave it out, and apply the mask inside the function.", "check_gradients"),
    # Captum's IntegratedGradients and LayerIntegratedGradients
    _Hint(("baselines", "baseline"), "Pass baselines=.", "explain"),
    _Hint(("target",), "Pass target=.", "explain"),
    _Hint(
        ("n_steps", "method"),
        "Pass tolerance=, such as 0.01: steps are added until the attributions add up that closely.",
        "explain",
    ),
    _Hint(("internal_batch_size",), "Pass batch_size=.", "explain"),
    _Hint(("return_convergence_delta",), "Leave it out, and read .delta and .converged of the result.", "explain"),
    _Hint(("layer",), "Pass the names of modules, as in layers=['embed'].", "explain"),
    _Hint(("attribute_to_layer_input",), "layers= attributes to outputs, so name the module before it.", "explain"),
    _Hint(("multiply_by_inputs",), "Leave it out: attributions are always multiplied by input - baseline.", "explain"),
    _Hint(("device_ids",), "Leave it out: the model runs on the device that it is on.", "explain"),
    _Hint(("grad_kwargs",), "Leave it out: the backward takes no options.", "explain"),
]

_INPUT_KEYWORDS = ("inputs", "additional_forward_args")


def with_keyword_hints(check: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Decorates a public function, or the `__init__` of a public class. Its signature stays as it is."""
    name = check.__qualname__.removesuffix(".__init__")
    taken = inspect.signature(check).parameters

    @functools.wraps(check)
    def run(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        __tracebackhide__ = True
        if unknown := [keyword for keyword in kwargs if keyword not in taken]:
            raise UnknownKeywordError(_message(name, unknown, taken))
        return check(*args, **kwargs)

    return run


def _message(check: str, unknown: list[str], taken: Collection[str]) -> str:
    """A line for each piece of advice, so that one edit mends the whole call."""
    keywords_by_advice: dict[str, list[str]] = {}
    for keyword in unknown:
        keywords_by_advice.setdefault(_advice(check, keyword, taken), []).append(f"{keyword}=")
    return "\n".join(
        f"gp.{check} takes no {' or '.join(keywords)}. {advice}" for advice, keywords in keywords_by_advice.items()
    )


def _advice(check: str, keyword: str, taken: Collection[str]) -> str:
    hints = [hint for hint in _HINTS if keyword in hint.keywords]
    for hint in hints:
        if hint.check in (None, check):
            return hint.advice
    if keyword in _INPUT_KEYWORDS and "args" in taken:
        return "Put all positional inputs in args, as a tuple, and the keywords in kwargs, as a dict."
    if keyword in _INPUT_KEYWORDS and "samples" in taken:
        return "Pass samples=, a list with a tuple of arguments for each call."
    if hints:
        return f"Leave it out, or call gp.{hints[0].check}. There, {hints[0].advice[0].lower()}{hints[0].advice[1:]}"
    return _advice_without_hint(keyword, taken)


def _advice_without_hint(keyword: str, taken: Collection[str]) -> str:
    """It may be a typo, or meant for the user's own model."""
    known = [name for name in taken if name != "self"]
    advice = closest(keyword, known, _LIKE_A_TYPO).strip() or f"It takes {', '.join(known)}."
    if "kwargs" in taken:
        advice += f" If it is for your model, pass kwargs={{{keyword!r}: ...}}."
    return advice
