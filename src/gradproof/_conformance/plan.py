"""What a sweep is asked to do, validated."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from gradproof._conformance import catalogue, sampled
from gradproof._conformance.cases import FLOATS, Inputs, Space
from gradproof._conformance.generated import Generated, as_inputs
from gradproof._numerics import measures
from gradproof._report import GradproofError
from gradproof._run import arguments, user_code

Known = Mapping[str, Any] | Callable[[dict[str, Any]], Any]

_COMPLEX = (torch.complex64, torch.complex128)
_FACTS = ("dtype", "device", "layout", "special", "phase")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The fields of an `OpSpec`, with either `samples` or a `generator`.

    Attributes:
        lenient: The inputs are the catalogue's, so nobody has said that the kernel has a backward.
        only: The one dtype to try, without being the user's choice.
    """

    name: str
    reference: Callable[..., Any]
    samples: list[Inputs] = field(default_factory=list)
    generator: Callable[..., Any] | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    options: dict[str, list[Any]] = field(default_factory=dict)
    specials: tuple[float, ...] = ()
    dtypes: tuple[torch.dtype, ...] = ()
    devices: tuple[str, ...] = ()
    exhaustive: bool = False
    known: dict[str, Known] = field(default_factory=dict)
    lenient: bool = False
    only: torch.dtype | None = None
    shadow_device: str | torch.device | None = None

    @staticmethod
    def of(
        reference: Any,
        samples: Any,
        sizes: Any,
        options: Any,
        specials: Any,
        dtypes: Any,
        exhaustive: bool,
        known: Any,
        name: str | None,
    ) -> "Plan":
        """From the arguments of `OpSpec`."""
        sizes, options, known = _table(sizes, "sizes"), _table(options, "options"), _table(known, "known_failures")
        lenient = isinstance(reference, str) and samples is None
        if isinstance(reference, str):
            entry = catalogue.find(reference)
            name, reference = name or reference, entry.reference
            if lenient:
                samples, sizes, options = entry.inputs, entry.sizes | sizes, entry.options | options
                specials = entry.specials if specials is None else specials
        reference = arguments.function(reference, "The reference")
        if samples is None:
            raise GradproofError(
                "A reference function needs inputs: pass samples=[args, ...]. Or name an operator from the catalogue: "
                f"{', '.join(catalogue.ENTRIES)}."
            )
        plan = Plan(
            name=name or arguments.title(reference),
            reference=reference,
            dtypes=_dtypes(dtypes),
            exhaustive=exhaustive,
            known=known,
            lenient=lenient,
        )
        if not all(callable(rule) or isinstance(rule, Mapping) for rule in known.values()):
            raise GradproofError(
                "known_failures= maps each reason to a dict such as {'dtype': torch.float16}, or to a function."
            )
        if callable(samples):
            return replace(
                plan,
                generator=samples,
                sizes=sizes,
                options=_options(samples, sizes, options),
                specials=_specials(specials),
            )
        if sizes or options or specials:
            raise GradproofError(
                "sizes=, options= and special_values= need a function (make, **sizes, **options) in place of the "
                "list of samples."
            )
        return replace(plan, samples=_samples(samples))

    def on(self, samples: Any, dtypes: Any, devices: Any) -> "Plan":
        """With the arguments of `check_op`, which replace the spec's."""
        plan = replace(self, dtypes=_dtypes(dtypes) or self.dtypes, devices=_devices(devices))
        return plan if samples is None else replace(plan, samples=_samples(samples), generator=None, lenient=False)

    def narrowed(self, dtype: torch.dtype, device: str) -> "Plan":
        """For one dtype on one device."""
        return replace(self, only=dtype, devices=(device,))

    def spaces(self, seed: int) -> list[Space]:
        """One space for the generator, or one for each sample."""
        spaces: list[Space] = [
            sampled.space_of(sample, number, seed, self.reference) for number, sample in enumerate(self.samples)
        ]
        if self.generator is not None:
            spaces = [
                Generated(
                    number=0,
                    seed=seed,
                    sizes=self.sizes,
                    options=self.options,
                    specials=self.specials,
                    function=self.generator,
                    lenient=self.lenient,
                    plain=self.lenient,
                )
            ]
        own = [name for space in spaces for name in (*space.fixed, *space.sizes, *space.options)]
        names = {*_FACTS, "at_fault", *own}
        for rule in self.known.values():
            if isinstance(rule, Mapping) and (unknown := [key for key in rule if key not in names]):
                raise GradproofError(
                    f"known_failures= names {unknown[0]!r}, but a case has only {', '.join(sorted(names))}."
                )
        for space in spaces:
            space.given += self.dtypes
        return spaces

    def dtypes_for(self, lead: torch.dtype | None) -> list[torch.dtype]:
        """The dtypes to try for a sample in `lead`, or for the generator. Its own, or float32, comes first."""
        if lead is not None and not measures.is_float(lead):
            found = [lead]
        else:
            found = list(
                self.dtypes or dict.fromkeys([lead or FLOATS[0], *(_COMPLEX if lead and lead.is_complex else FLOATS)])
            )
            found = [dtype for dtype in found if lead is None or dtype.is_complex or not lead.is_complex]
        return sorted((d for d in found if self.only in (None, d)), key=lambda dtype: dtype != (lead or FLOATS[0]))

    def all_dtypes(self) -> list[torch.dtype]:
        """Every dtype that some case has."""
        leads = [None] if self.generator else [sampled.lead_of(sample) for sample in self.samples]
        return list(dict.fromkeys(dtype for lead in leads for dtype in self.dtypes_for(lead)))

    def devices_for(self, sample: Inputs | None) -> list[str]:
        """The devices to try for a sample, or for the generator."""
        usual = ["cpu"] + ["cuda"] * torch.cuda.is_available() if sample is None else [sample.device]
        return list(self.devices) or usual

    def all_devices(self) -> list[str]:
        """Every device that some case has."""
        samples = [None] if self.generator else self.samples
        return list(dict.fromkeys(device for sample in samples for device in self.devices_for(sample)))

    def excuse(self, facts: dict[str, Any]) -> str | None:
        """The reason for which a case is known to fail."""
        for reason, rule in self.known.items():
            if isinstance(rule, Mapping):
                if all(_matches(facts.get(key), wanted) for key, wanted in rule.items()):
                    return reason
            elif user_code.forward(rule, (facts,), {}, f"known_failures[{reason!r}]"):
                return reason
        return None


def _matches(value: Any, wanted: Any) -> bool:
    forms = {repr(value)} | ({repr(measures.dtype_name(value))} if isinstance(value, torch.dtype) else set())
    choices = [wanted, *wanted] if isinstance(wanted, list | tuple | set | range) else [wanted]
    return any(repr(choice) in forms or (isinstance(value, int | float) and choice == value) for choice in choices)


def _table(value: Any, what: str) -> dict[str, Any]:
    if value is not None and not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise GradproofError(f"{what}= must be a dict with strings for keys, not {value!r:.80}.")
    return dict(value or {})


def _options(generator: Callable[..., Any], sizes: dict[str, Any], options: dict[str, Any]) -> dict[str, list[Any]]:
    for name, size in sizes.items():
        if type(size) is not int or size < 1:
            raise GradproofError(f"sizes[{name!r}] must be the usual size, a whole number from 1, not {size!r}.")
    for name, values in options.items():
        if not isinstance(values, list | tuple | range) or not values:
            raise GradproofError(f"options[{name!r}] must be a list of values to try, not {values!r}.")
    if taken := [name for name in (*sizes, *options) if name in _FACTS or (name in sizes and name in options)]:
        raise GradproofError(
            f"The name {taken[0]!r} is taken. Give each size and option its own, and none of {', '.join(_FACTS)}."
        )
    try:
        inspect.signature(generator).bind(None, **sizes, **options)
    except TypeError as error:
        raise GradproofError(f"The function must take make, and then each size and option by name: {error}.") from error
    return {name: list(values) for name, values in options.items()}


def _specials(values: Any) -> tuple[float, ...]:
    if values is not None and not (
        isinstance(values, list | tuple) and all(isinstance(v, int | float) for v in values)
    ):
        raise GradproofError(f"special_values= must be a list of numbers, not {values!r:.80}.")
    return tuple(map(float, values or ()))


def _samples(samples: Any) -> list[Inputs]:
    if isinstance(samples, Tensor | str | Mapping) or not isinstance(samples, Iterable):
        raise GradproofError(
            f"samples= must be a list of calls, such as [(x, weight)], not a {type(samples).__name__}."
        )
    found = [as_inputs(sample, f"samples[{i}]") for i, sample in enumerate(samples)]
    if not found:
        raise GradproofError("samples= is empty, so nothing would be checked. Give at least one call.")
    for number, sample in enumerate(found):
        arguments.inputs(sample.args, sample.kwargs)
        if not sample.tensors():
            raise GradproofError(
                f"samples[{number}] holds no tensor. Each sample is one call: write samples=[(x, weight)]."
            )
    return found


def _listed(value: Any, what: str, single: Any) -> list[Any]:
    found = (
        []
        if value is None
        else [value]
        if isinstance(value, single) or not isinstance(value, Iterable)
        else list(value)
    )
    if value is not None and not found:
        raise GradproofError(f"{what}= is empty, so nothing would be checked. Leave it out to try the usual ones.")
    return found


def _dtypes(value: Any) -> tuple[torch.dtype, ...]:
    known = {measures.dtype_name(dtype): dtype for dtype in (*FLOATS, *_COMPLEX)}
    names = [str(item).removeprefix("torch.") for item in _listed(value, "dtypes", str)]
    if unknown := [name for name in names if name not in known]:
        raise GradproofError(f"dtypes= takes {', '.join(known)}, not {unknown[0]!r}.")
    return tuple(dict.fromkeys(known[name] for name in names))


def _devices(value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(arguments.device(item, "the device")) for item in _listed(value, "devices", str)))
