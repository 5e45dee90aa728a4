"""One step of a distributed run, as the step of a single process that it stands for."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from gradproof._run.model import Call, Description, MicroBatch, Port, Rank, Run, Weight, common_keys, merged_call
from gradproof._traces.store.assembly import Part
from gradproof._traces.store.joined_tensors import TensorJoiner


class Joiner:
    """Joins what the ranks have in common. `TensorJoiner` does so for each tensor.

    Args:
        other: The step that it will be compared with. That settles which dim a plain tensor is split along, and of
            copies that differ the one furthest from it is taken.
        averaged: Each data-parallel rank's loss is a mean over its own rows, so its activations' gradients are too
            large by the number of those ranks.
    """

    def __init__(self, parts: Sequence[Part], other: Run | None = None, averaged: bool = True) -> None:
        self._notes = [note for part in parts for note in part.step.notes]
        if _is_split_by_hand(parts):
            parts = [part._replace(rank=_as_model_parallel(part.rank)) for part in parts]
            self._notes.append(
                "The ranks have one batch and other weights, so they were taken for a model split by hand. "
                "Its shards can be joined only from a full trace."
            )
        self._parts, self._other = parts, other or Run()
        self._steps = [part.step for part in parts]
        self._tensors = TensorJoiner(parts, averaged)

    def step(self) -> Run:
        """The joined step."""
        weights, batches, groups_by_rank = self._weights(), self._micro_batches(), self._groups_by_rank()
        return replace(
            self._steps[0],
            micro_batches=batches,
            weights=weights,
            groups=self._groups_to_judge([groups for groups, _ in groups_by_rank]),
            groups_by_rank=groups_by_rank,
            rank=self._parts[0].rank,
            ranks_seen=[part.number for part in self._parts],
            partly_joined=bool(self._tensors.left_out),
            notes=list(dict.fromkeys(self._notes + self._tensors.left_out)),
            blind_spots=[reason for step in self._steps for reason in step.blind_spots],
            verify=self._verify,
        )

    def _verify(self) -> None:
        for step in self._steps:
            step.verify()

    def _groups_by_rank(self) -> list[tuple[list[Description], list[int]]]:
        found: dict[str, tuple[list[Description], list[int]]] = {}
        for part in self._parts:
            _, ranks = found.setdefault(repr(part.step.groups), (part.step.groups, []))
            ranks.append(part.number)
        return list(found.values())

    def _groups_to_judge(self, versions: list[list[Description]]) -> list[Description]:
        """Of optimizers that differ in their settings alone, one that also differs from the other run's."""
        alike = [groups for groups in versions if len(groups) == len(self._steps[0].groups)]
        return next((groups for groups in alike if self._other.groups and groups != self._other.groups), alike[0])

    def _weights(self) -> list[Weight]:
        by_name = [{weight.name: weight for weight in step.weights} for step in self._steps]
        theirs = {name: weight for weight in self._other.weights for name in weight.names}
        names = common_keys(by_name)
        if len(names) < max(map(len, by_name)):
            self._notes.append("Weights that not every rank holds were left out.")
        joined = [self._tensors.weight([each[name] for each in by_name], theirs.get(name)) for name in names]
        if None in joined:
            self._notes.append("Weights whose sketches could not be joined were left out.")
        return list(filter(None, joined))

    def _micro_batches(self) -> list[MicroBatch]:
        """In the first rank's order. One rank may validate alone, so calls with and without a graph pair apart."""
        joined = dict([*self._micro_batches_with(grad_enabled=True), *self._micro_batches_with(grad_enabled=False)])
        return [joined[batch] for batch in self._steps[0].micro_batches if batch in joined]

    def _micro_batches_with(self, grad_enabled: bool) -> Iterator[tuple[MicroBatch, MicroBatch]]:
        """Each of the first rank's, with the joined one."""

        def chosen(run: Run) -> list[MicroBatch]:
            return [batch for batch in run.micro_batches if batch.grad_enabled == grad_enabled and not batch.failed]

        per_rank, theirs = list(map(chosen, self._steps)), chosen(self._other)
        if len(set(map(len, per_rank))) > 1:
            self._notes.append("The ranks call the model a different number of times, so some calls were left out.")
            if not grad_enabled:
                return
        for index, batches in enumerate(zip(*per_rank, strict=False)):
            other = theirs[index] if len(theirs) == len(per_rank[0]) else MicroBatch()
            yield batches[0], self._micro_batch(batches, other)

    def _micro_batch(self, batches: Sequence[MicroBatch], other: MicroBatch) -> MicroBatch:
        inputs = self._ports([batch.inputs for batch in batches], other.inputs, is_batch=True)
        calls = self._calls([batch.calls for batch in batches], {call.site: call for call in other.walk()})
        return replace(batches[0], inputs=inputs, calls=calls)

    def _calls(self, per_rank: list[list[Call]], theirs: dict[str, Call]) -> list[Call]:
        by_site = [{call.site: call for call in calls} for calls in per_rank]
        sites = common_keys(by_site)
        if len(sites) < max(map(len, by_site)):
            self._notes.append("Call sites that not every rank reached were left out.")
        return [self._call([each[site] for each in by_site], theirs) for site in sites]

    def _call(self, calls: list[Call], theirs: dict[str, Call]) -> Call:
        other = theirs.get(calls[0].site) or Call(calls[0].site)
        inputs = self._ports([call.inputs for call in calls], other.inputs)
        outputs = self._ports([call.outputs for call in calls], other.outputs)
        return merged_call(calls, inputs, outputs, self._calls([call.children for call in calls], theirs))

    def _ports(
        self, per_rank: list[Mapping[str, Port]], theirs: Mapping[str, Port], is_batch: bool = False
    ) -> dict[str, Port]:
        found = {}
        for name in common_keys(per_rank):
            if port := self._tensors.port([ports[name] for ports in per_rank], theirs.get(name), is_batch):
                found[name] = port
        return found


def _as_model_parallel(rank: Rank) -> Rank:
    return Rank(model=rank.data, model_size=rank.data_size, guessed=True)


def _is_split_by_hand(parts: Sequence[Part]) -> bool:
    """Ranks without a wrapper that get the same inputs, and hold more than one matrix that differs."""
    if len(parts) < 2 or not parts[0].rank.guessed:
        return False
    inputs = {_input_digests(part.step) for part in parts}
    matrices = [[weight.value.digest for weight in part.step.weights if len(weight.value.shape) > 1] for part in parts]
    return len(inputs) == 1 and sum(len(set(digests)) > 1 for digests in zip(*matrices, strict=False)) > 1


def _input_digests(run: Run) -> tuple[str, ...]:
    return tuple(port.value.digest for batch in run.micro_batches for port in batch.inputs.values())
