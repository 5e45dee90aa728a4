"""The words for a failure, and for the case in which it shows."""

from collections.abc import Sequence

from gradproof._conformance import layouts
from gradproof._conformance.cases import Case, InputSpace, OpArguments
from gradproof._conformance.failures import Circumstance, KernelFailure, KernelSymptom
from gradproof._numerics import measures

_SYMPTOMS = {
    KernelSymptom.WRONG_OUTPUT_COUNT: "the kernel returns {got} tensors where the reference returns {expected}",
    KernelSymptom.NO_GRADIENT: "no gradient reaches {name}",
    KernelSymptom.STRAY_NAN: "{result} holds NaN where the reference has a number",
    KernelSymptom.STRAY_INFINITY: "{result} holds infinity where the reference has a number",
    KernelSymptom.MISSING_NAN: "{result} differs where the reference gives NaN",
    KernelSymptom.MISSING_INFINITY: "{result} differs where the reference gives infinity",
    KernelSymptom.MISSING_ZERO: "{result} is not zero where the reference's is",
    KernelSymptom.WRITES_INTO_INPUT: "the {writer} writes into {name}, which the reference leaves alone",
    KernelSymptom.WRITES_AROUND_INPUT: (
        "the {writer} writes outside the elements of {name}, which the reference leaves alone"
    ),
    KernelSymptom.REUSES_OUTPUT_MEMORY: (
        "a second call overwrites the output of the first, so the kernel hands out memory that it reuses"
    ),
}

_CIRCUMSTANCES = {
    Circumstance.WITH_GRAPH: "with arguments that require a gradient, {}",
    Circumstance.SECOND_BACKWARD: "a second backward on a retained graph differs from the first: {}",
    Circumstance.AFTER_OTHER_VALUES: "after a call on other values, {}",
    Circumstance.ONLY_AT_FIRST: "a later call with the same input is right, but on the first call {}",
    Circumstance.ONLY_LATER: "the first call is right, but on a later one with the same input {}",
    Circumstance.CALL_BEFORE_BACKWARD: (
        "when another call comes between the forward and its backward, {}. Keep what it needs in ctx"
    ),
}

_ADVICE = {
    KernelSymptom.NO_GRADIENT: "Look for a detach, or a backward that returns None for it.",
    KernelSymptom.WRONG_DTYPE: "Cast the result before it is returned.",
    KernelSymptom.WRITES_INTO_INPUT: "Write to a copy.",
    KernelSymptom.WRITES_AROUND_INPUT: "Check the bounds and the masks of its stores.",
    KernelSymptom.REUSES_OUTPUT_MEMORY: "Allocate the output in each call.",
    KernelSymptom.READS_UNWRITTEN_MEMORY: "Write every element, or start from torch.zeros.",
    KernelSymptom.MISSING_NAN: "Look for a max, a clamp or a comparison that drops NaN.",
    Circumstance.SECOND_BACKWARD: "Leave the saved tensors unchanged in the backward.",
    Circumstance.AFTER_OTHER_VALUES: "Look for a cache whose key is only a shape or an address.",
    Circumstance.ONLY_AT_FIRST: "Look at what only a first call does, such as autotuning runs that add to one output.",
    Circumstance.ONLY_LATER: "Look for a buffer or an accumulator that is kept between calls.",
}
"""What to try, where one cause is by far the most common."""


def failure_message(failure: KernelFailure, when: str | None) -> str:
    """A finding's message. `when` finishes the sentence "This happens ..."."""
    text = _symptom(failure)
    for circumstance in failure.circumstances:
        text = _CIRCUMSTANCES[circumstance].format(text)
    message = f"{text[0].upper()}{text[1:]}."
    if when:
        message += f" This happens {when}."
    advice = _advice(failure)
    return f"{message} {advice}" if advice else message


def _advice(failure: KernelFailure) -> str | None:
    """The circumstance says more about the cause than the symptom does."""
    if failure.circumstances:
        return _ADVICE.get(failure.circumstances[-1])
    return _ADVICE.get(failure.symptom)


def worse_elsewhere(failure: KernelFailure, where: str) -> str:
    """A sentence about a failure that was merged into a milder one."""
    return f"It is worse for {where}, where {_symptom(failure)}."


def _symptom(failure: KernelFailure) -> str:
    name = failure.names[0] if failure.names else ""
    result = _result(failure, name)
    match failure.symptom:
        case KernelSymptom.CRASH:
            return "the kernel crashes the process" + ("" if failure.got is None else f" ({failure.got})")
        case KernelSymptom.WRONG_SHAPE:
            return f"{result} has shape {list(failure.got)}, not {list(failure.expected)}"
        case KernelSymptom.WRONG_DTYPE:
            return f"{result} is {measures.dtype_name(failure.got)}, not {measures.dtype_name(failure.expected)}"
        case KernelSymptom.WRONG_VALUES:
            assert failure.pattern is not None
            return f"{result} {failure.pattern.describe()}"
        case KernelSymptom.READS_UNWRITTEN_MEMORY:
            what = result if failure.backward else "the result"
            return (
                f"{what} depends on memory that was never written, such as a part of torch.empty that the kernel skips"
            )
    writer = "backward" if failure.backward else "kernel"
    return _SYMPTOMS[failure.symptom].format(
        name=name, result=result, writer=writer, got=failure.got, expected=failure.expected
    )


def _result(failure: KernelFailure, name: str) -> str:
    if failure.backward:
        return f"the gradient of {name}"
    return f"the new value of {name}" if failure.in_place else f"the {name}"


def describe_case(space: InputSpace, case: Case, inputs: OpArguments) -> str:
    """Such as "(float32[4, 8]), on cuda, args[0] transposed"."""
    words = [str(inputs)]
    if case.device != "cpu":
        words.append(f"on {case.device}")
    if case.layout in layouts.UNUSUAL:
        words.append(f"{case.target or 'each tensor'} {layouts.UNUSUAL[case.layout]}")
    if case.special is not None:
        words.append(f"with {space.special_value(case)} among the values")
    return ", ".join(words)


def either(words: Sequence[str]) -> str:
    """Such as "a, b or c"."""
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} or {words[-1]}"
