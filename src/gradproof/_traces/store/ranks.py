"""The folders of a distributed run's ranks, as one trace."""

from pathlib import Path

from gradproof._report import GradproofError
from gradproof._report.words import listing, steps_text
from gradproof._run.model import Rank, Run
from gradproof._traces.store import folder
from gradproof._traces.store.assembly import Part
from gradproof._traces.store.joining import Joiner
from gradproof._traces.store.reader import TraceReader


class Ranked:
    """A trace that several ranks wrote.

    Attributes:
        steps: Those that every rank finished. If only one rank recorded at all, its own.
        unfinished: For each other step in which the model trained, the ranks that did not finish it.
    """

    def __init__(self, root: Path, detail: str, size: int) -> None:
        self._root, self.detail, self.size = root, detail, size
        self._ranks = {number: TraceReader(home, detail) for number, home in _rank_folders(root, size).items()}
        last_steps = {number: stored.read(stored.steps[-1]) for number, stored in self._ranks.items() if stored.steps}
        _require_one_job(root, list(last_steps.values()))
        missing = self._missing_ranks(last_steps)
        self.steps = [step for step, ranks in missing.items() if not ranks]
        # After the last update one rank may evaluate or save by itself, which is no unfinished step.
        idle = _steps_without_training(list(last_steps.values()))
        self.unfinished = {step: ranks for step, ranks in missing.items() if ranks and step not in idle}

    def _missing_ranks(self, last_steps: dict[int, Run]) -> dict[int, list[int]]:
        """For each step that some rank began, the ranks that did not finish it."""
        finished = {number: set(stored.steps) for number, stored in self._ranks.items()}
        begun = sorted(set().union(*finished.values()))
        if len(finished) == 1:
            return {step: [] for step in begun}
        for number, run in last_steps.items():
            if run.interrupted:
                finished[number].remove(run.step)
        return {step: [rank for rank in range(self.size) if step not in finished.get(rank, ())] for step in begun}

    def read(self, number: int) -> Run:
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
        if not _is_one_grid([part.rank for part in found]):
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
        groups: dict[str, list[int]] = {}
        for step, ranks in self.unfinished.items():
            groups.setdefault(ranks_text(ranks), []).append(step)
        return [
            f"{who.capitalize()} of {self._root.name or self._root} did not finish {steps_text(steps)}, so that was "
            "left out. Look there for a crash or a hang, or copy every node's folders."
            for who, steps in groups.items()
        ]


def _rank_folders(root: Path, size: int) -> dict[int, Path]:
    homes = {n: folder.rank_folder(root, folder.Seat(n, size)) for n in folder.rank_numbers(root) if n < size}
    for home in homes.values():
        if not home.resolve().is_relative_to(root.resolve()):
            folder.require_inside(root, home)
    return homes


def _require_one_job(root: Path, runs: list[Run]) -> None:
    jobs = {run.rank.job for run in runs if run.rank}
    if len(jobs) > 1:
        raise GradproofError(
            f"The ranks in {root} come from {len(jobs)} different runs. Record again into an empty folder."
        )


def _steps_without_training(runs: list[Run]) -> set[int]:
    return {run.step for run in runs if not any(batch.grad_enabled for batch in run.micro_batches)}


def _is_one_grid(ranks: list[Rank]) -> bool:
    """Whether the ranks agree on the grid's size, and each has a place of its own on it."""
    sizes = {(rank.data_size, rank.model_size) for rank in ranks}
    places = {(rank.data, rank.model) for rank in ranks if rank.data < rank.data_size and rank.model < rank.model_size}
    return len(sizes) <= 1 and len(places) == len(ranks)


def ranks_text(ranks: list[int]) -> str:
    """Such as "ranks 1, 3"."""
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {listing([str(rank) for rank in ranks], 8)}"
