"""What a sweep is asked to do: the reference, where its inputs come from, and on which dtypes and devices."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from gradproof._conformance import catalogue, sampled, validation
from gradproof._conformance.cases import InputSpace, OpArguments
from gradproof._conformance.generated import GeneratedSpace
from gradproof._numerics import measures
from gradproof._report import GradproofError
from gradproof._run import arguments, user_code

KnownFailureRule = Mapping[str, Any] | Callable[[dict[str, Any]], Any]
"""Says which cases a known failure excuses: the values that they have, or a function of a case's facts."""


@dataclass(frozen=True, kw_only=True)
class SweepPlan:
    """The validated arguments of `OpSpec` and `check_op`, with either `samples` or a `generator`.

    Attributes:
        dtypes: Those that the user named, if any. Likewise `devices`.
        catalogue_inputs: The generator is the catalogue's own.
        only_dtype: The one dtype to try, which does not count as named by the user.
    """

    name: str
    reference: Callable[..., Any]
    samples: list[OpArguments] = field(default_factory=list)
    generator: Callable[..., Any] | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    options: dict[str, list[Any]] = field(default_factory=dict)
    specials: tuple[float, ...] = ()
    dtypes: tuple[torch.dtype, ...] = ()
    devices: tuple[str, ...] = ()
    exhaustive: bool = False
    known_failures: dict[str, KnownFailureRule] = field(default_factory=dict)
    catalogue_inputs: bool = False
    only_dtype: torch.dtype | None = None
    shadow_device: str | torch.device | None = None

    def overridden(self, samples: Any = None, dtypes: Any = None, devices: Any = None) -> "SweepPlan":
        """With the arguments of `check_op`, which replace the spec's."""
        plan = replace(self, dtypes=validation.dtypes(dtypes) or self.dtypes, devices=validation.devices(devices))
        if samples is None:
            return plan
        return replace(plan, samples=validation.samples(samples), generator=None, catalogue_inputs=False)

    def narrowed(self, dtype: torch.dtype, device: str) -> "SweepPlan":
        """For one dtype on one device."""
        return replace(self, only_dtype=dtype, devices=(device,))

    def spaces(self, seed: int) -> list[InputSpace]:
        """One space for the generator, or one for each sample."""
        spaces: list[InputSpace]
        if self.generator is None:
            spaces = [
                sampled.space_of(sample, number, seed, self.reference) for number, sample in enumerate(self.samples)
            ]
        else:
            spaces = [
                GeneratedSpace(
                    number=0,
                    seed=seed,
                    sizes=self.sizes,
                    options=self.options,
                    specials=self.specials,
                    function=self.generator,
                    backward_optional=self.catalogue_inputs,
                    float64_safe=self.catalogue_inputs,
                )
            ]
        self._check_names_in_known_failures(spaces)
        return [replace(space, named_dtypes=space.named_dtypes + self.dtypes) for space in spaces]

    def _check_names_in_known_failures(self, spaces: list[InputSpace]) -> None:
        """A misspelt name would match no case, and so excuse nothing."""
        names = {*validation.RESERVED_NAMES, "at_fault"}
        for space in spaces:
            names.update(space.constants, space.sizes, space.options)
        for rule in self.known_failures.values():
            if isinstance(rule, Mapping) and (unknown := [key for key in rule if key not in names]):
                raise GradproofError(
                    f"known_failures= names {unknown[0]!r}, but a case has only {', '.join(sorted(names))}."
                )

    def dtypes_for(self, sample: OpArguments | None) -> list[torch.dtype]:
        """The dtypes to try for a sample, or for the generator. The sample's own, or else float32, comes first."""
        own = torch.float32 if sample is None else sampled.varied_dtype(sample)
        dtypes = [dtype for dtype in self._dtypes_in_place_of(own) if self.only_dtype in (None, dtype)]
        return sorted(dtypes, key=lambda dtype: dtype != own)

    def _dtypes_in_place_of(self, own: torch.dtype) -> list[torch.dtype]:
        if not measures.is_float(own):
            return [own]
        usual = validation.COMPLEX_DTYPES if own.is_complex else validation.REAL_DTYPES
        dtypes = self.dtypes or dict.fromkeys([own, *usual])
        return [dtype for dtype in dtypes if dtype.is_complex or not own.is_complex]

    def devices_for(self, sample: OpArguments | None) -> list[str]:
        """The devices to try for a sample, or for the generator."""
        if self.devices:
            return list(self.devices)
        if sample is not None:
            return [sample.device]
        return ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]

    def all_dtypes(self) -> list[torch.dtype]:
        """Every dtype that some case has."""
        return list(
            dict.fromkeys(dtype for sample in self._sample_of_each_space() for dtype in self.dtypes_for(sample))
        )

    def all_devices(self) -> list[str]:
        """Every device that some case has."""
        samples = self._sample_of_each_space()
        return list(dict.fromkeys(device for sample in samples for device in self.devices_for(sample)))

    def _sample_of_each_space(self) -> list[OpArguments | None]:
        return [*self.samples] if self.generator is None else [None]

    def known_reason(self, facts: dict[str, Any]) -> str | None:
        """The reason for which a case with these facts is known to fail, if it is."""
        for reason, rule in self.known_failures.items():
            if isinstance(rule, Mapping):
                applies = all(_matches(facts.get(key), wanted) for key, wanted in rule.items())
            else:
                applies = user_code.forward(rule, (facts,), {}, f"known_failures[{reason!r}]")
            if applies:
                return reason
        return None


def plan_for_spec(
    reference: Any,
    samples: Any,
    *,
    sizes: Any,
    options: Any,
    specials: Any,
    dtypes: Any,
    exhaustive: bool,
    known_failures: Any,
    name: str | None,
) -> SweepPlan:
    """The plan for the arguments of `OpSpec`, which may be anything until they are checked here."""
    sizes = validation.string_keyed(sizes, "sizes")
    options = validation.string_keyed(options, "options")
    known_failures = validation.string_keyed(known_failures, "known_failures")

    catalogue_inputs = False
    if isinstance(reference, str):
        entry = catalogue.find(reference)
        name = name or reference
        reference = entry.reference
        if samples is None:
            catalogue_inputs = True
            samples = entry.inputs
            sizes = entry.sizes | sizes
            options = entry.options | options
            specials = entry.specials if specials is None else specials
    reference = arguments.function(reference, "The reference")
    if samples is None:
        raise GradproofError(
            "A reference function needs inputs: pass samples=[args, ...]. Or name an operator from the catalogue: "
            f"{', '.join(catalogue.ENTRIES)}."
        )

    plan = SweepPlan(
        name=name or arguments.title(reference),
        reference=reference,
        dtypes=validation.dtypes(dtypes),
        exhaustive=exhaustive,
        known_failures=validation.known_failures(known_failures),
        catalogue_inputs=catalogue_inputs,
    )
    return _with_inputs(plan, samples, sizes, options, specials)


def _with_inputs(
    plan: SweepPlan, samples: Any, sizes: dict[str, Any], options: dict[str, Any], specials: Any
) -> SweepPlan:
    """`samples` is a list of calls, or a function that makes them."""
    if callable(samples):
        return replace(
            plan,
            sizes=validation.sizes(sizes),
            options=validation.options(options),
            generator=validation.generator(samples, sizes, options),
            specials=validation.special_values(specials),
        )
    if sizes or options or specials:
        raise GradproofError(
            "sizes=, options= and special_values= need a function (make, **sizes, **options) in place of the "
            "list of samples."
        )
    return replace(plan, samples=validation.samples(samples))


def _matches(value: Any, wanted: Any) -> bool:
    """Whether a fact about a case is the value that a rule wants, or one of a list of them."""
    if isinstance(wanted, list | tuple | set | range) and any(_is_same(value, choice) for choice in wanted):
        return True
    return _is_same(value, wanted)  # the fact may be a list itself


def _is_same(value: Any, wanted: Any) -> bool:
    if repr(value) == repr(wanted):  # unlike `==`, this finds NaN, and gives an answer for tensors
        return True
    if isinstance(value, torch.dtype):
        return repr(measures.dtype_name(value)) == repr(wanted)
    return isinstance(value, int | float) and bool(wanted == value)
