"""The folders of a distributed run's ranks, as one trace."""

from pathlib import Path

from gradproof._report import GradproofError
from gradproof._report.words import listing
from gradproof._run.model import Step
from gradproof._traces.store import folder
from gradproof._traces.store.joining import Joiner, Part
from gradproof._traces.store.reader import Stored


class Ranked:
    """A trace that several ranks wrote.

    Attributes:
        steps: Those that every rank finished. If only one rank recorded at all, its own.
        unfinished: For each other step in which the model trained, the ranks that did not finish it.
    """

    def __init__(self, root: Path, detail: str, size: int) -> None:
        self._root, self.detail, self.size = root, detail, size
        homes = {n: folder.rank_folder(root, folder.Seat(n, size)) for n in folder.rank_numbers(root) if n < size}
        for home in homes.values():
            if not home.resolve().is_relative_to(root.resolve()):
                folder.require_inside(root, home)
        self._ranks = {number: Stored(home, detail) for number, home in homes.items()}
        have = {number: set(stored.steps) for number, stored in self._ranks.items()}
        lasts = {number: stored.read(stored.steps[-1]) for number, stored in self._ranks.items() if stored.steps}
        if len(jobs := {step.rank.job for step in lasts.values() if step.rank}) > 1:
            raise GradproofError(
                f"The ranks in {root} come from {len(jobs)} different runs. Record again into an empty folder."
            )
        idle = {step.number for step in lasts.values() if not any(batch.training for batch in step.micro_batches)}
        begun = set().union(*have.values())
        for number, step in lasts.items() if len(have) > 1 else ():
            have[number] -= {step.number} if step.interrupted else set()
        expected = range(size) if len(have) != 1 else list(have)
        missing = {step: [n for n in expected if step not in have.get(n, ())] for step in sorted(begun)}
        self.steps = [step for step, ranks in missing.items() if not ranks]
        # After the last update one rank may evaluate or save by itself.
        trained = {step.number for step in lasts.values()} - idle
        self.unfinished = {
            step: ranks for step, ranks in missing.items() if ranks and (step not in idle or step in trained)
        }

    def read(self, number: int) -> Step:
        """One step, joined from what the ranks' own guesses suggest."""
        return Joiner(self.parts(number)).step()

    def parts(self, number: int) -> list[Part]:
        """Each rank's own record of a step."""
        found = []
        for rank, stored in self._ranks.items():
            step = stored.read(number)
            if step.rank is None or step.rank.data_size * step.rank.model_size > self.size:
                raise folder.damaged(self._root / f"rank-{rank:05d}", f"step {number} has no place among the ranks")
            found.append(Part(rank, step.rank, step))
        grids = {(part.rank.data_size, part.rank.model_size) for part in found}
        seats = {
            (p.rank.data, p.rank.model)
            for p in found
            if p.rank.data < p.rank.data_size and p.rank.model < p.rank.model_size
        }
        if len(grids) > 1 or len(seats) < len(found):
            raise GradproofError(
                f"The ranks of {self._root} do not form one grid of data-parallel groups by model-parallel shards. "
                "Pipeline stages cannot be joined: give each rank a path of its own, and diff rank against rank."
            )
        if len(found) == 1:
            found[0].step.notes.append(
                f"Only rank {found[0].number} of {self.size} recorded, so the others were not seen."
            )
        return found

    def doubts(self) -> list[str]:
        """Words for the steps that some ranks did not finish."""
        groups: dict[str, list[str]] = {}
        for step, ranks in self.unfinished.items():
            groups.setdefault(ranks_text(ranks), []).append(str(step))
        return [
            f"{who.capitalize()} of {self._root.name or self._root} did not finish step{'s' * (len(steps) > 1)} "
            f"{listing(steps)}, so that was left out. Look there for a crash or a hang, or copy every node's folders."
            for who, steps in groups.items()
        ]


def ranks_text(ranks: list[int]) -> str:
    """Such as "ranks 1, 3"."""
    return f"rank{'s' * (len(ranks) > 1)} {listing([str(rank) for rank in ranks], 8)}"
