"""The ranks of a data-parallel job hold the same weights, and get different batches."""

import math
from collections import Counter, deque
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
from torch.nn.parallel import DistributedDataParallel

from gradproof import _torch
from gradproof._numerics.tolerances import drift
from gradproof._numerics.tolerances import training as rules
from gradproof._report import Finding, Kind
from gradproof._run.frames import Line
from gradproof._watch import samples
from gradproof._watch.events import Forward, Move, Update
from gradproof._watch.findings import Message, Problem
from gradproof._watch.law import Law
from gradproof._watch.ledger import Change
from gradproof._watch.peers import Peers
from gradproof._watch.registry import Weight

_SLOTS = 32
"""Each rank keeps its notes of this many looks in the store, since ranks that never synchronise may be far apart."""

_MOST_PEERS = 3
_FACTORS = np.sin(np.arange(1, samples.SAMPLE_SIZE + 1) ** 2.0) / math.sqrt(samples.SAMPLE_SIZE / 2)


class _Look(NamedTuple):
    """What this rank saw in one step. `note` is what the others get, and `peers` those yet to be compared."""

    note: dict[str, Any]
    weights: dict[str, Weight]
    line: Line | None
    peers: list[int]
    is_wrapped: bool


class ReplicasAgree(Law):
    """Without DDP or FSDP2 the ranks may be an ensemble or a pipeline, so what differs is then only a warning."""

    title = "replicas agree, and get different batches"
    untested = "The run has one process."

    def start(self) -> None:
        self._number = Peers.next_number()
        self._peers: Peers | None = None
        self._waiting: deque[_Look] = deque(maxlen=_SLOTS)
        self._look: _Look | None = None
        self._batch: float | None = None
        self._began_equal: set[tuple[int, str]] = set()
        self._counts: Counter[tuple[str, int]] = Counter()
        self._began: dict[tuple[str, int], int] = {}
        self._bypassed = self.streaks()
        self._calls: dict[str, Line | None] = {}

    def after_forward(self, forward: Forward) -> None:
        if not self.clock.looking or not forward.builds_graph or not Peers.exist():
            return
        self._batch = forward.batch if self._batch is None else self._batch
        wrappers = [part for part in forward.module.modules() if isinstance(part, DistributedDataParallel)]
        if wrappers:
            self._calls["synced" if wrappers[0].require_backward_grad_sync else "no_sync"] = forward.line
        elif any(part is forward.module for wrapper in self.run.registry.wrappers for part in wrapper.modules()):
            self._calls["inner"] = forward.line

    def before_update(self, update: Update) -> None:
        if not update.moves or not Peers.exist():
            return
        if self._peers is None:
            self._peers = Peers(self._number)
            self._peers.leave("watching", True)
        self.untested = "No other rank's watcher was heard from."
        if any(map(_torch.takes_uneven_inputs, self.run.registry.wrappers)):
            self.untested = "Under DDP's join() the ranks take different numbers of steps."
            return
        self._judge_bypass(update)
        if self._look is None:
            group = self._data_parallel_ranks()
            peers = [rank for rank in group or range(self._peers.size) if rank != self._peers.rank]
            note: dict[str, Any] = {"step": self.clock.step, "batch": self._batch, "weights": {}, "rates": []}
            self._look = _Look(note, {}, update.line, _some(peers), group is not None)
        self._look.note["rates"] += update.rates
        for move in update.moves:
            if move.before is not None and move.weight.model is not None and move.weight.tensor.requires_grad:
                self._add(self._look, move)

    def _data_parallel_ranks(self) -> list[int] | None:
        groups = map(_torch.data_parallel_ranks, [*self.run.registry.wrappers, *self.run.registry.roots()])
        return next(filter(None, groups), None)

    def _add(self, look: _Look, move: Move) -> None:
        """Shards with the same start are replicas."""
        assert move.weight.model is not None and move.before is not None
        sharding = _torch.sharding(move.weight.tensor)
        key = f"{move.weight.model.label} {move.weight.name} {() if sharding is None else sharding.start}"
        gradient = np.zeros_like(move.before) if move.gradient is None else move.gradient
        look.weights[key] = move.weight
        look.note["weights"][key] = [_summary(move.before), _summary(gradient)]

    def _judge_bypass(self, update: Update) -> None:
        """This needs no other rank. Gradients that the user has rewritten may have been reduced by hand."""
        accounts = [account for move in update.moves if (account := self.run.ledger[move.weight]).fresh]
        wrapped = {id(tensor) for wrapper in self.run.registry.wrappers for tensor in wrapper.parameters()}
        if not self._calls or not any(id(move.weight.tensor) in wrapped for move in update.moves):
            return
        is_local = "synced" not in self._calls and all(account.change is not Change.REWRITTEN for account in accounts)
        began = self._bypassed.count(update.stepper, is_local and bool(accounts))
        if began is not None:
            if "inner" in self._calls:
                cause = "The model is called without its DDP wrapper"
                advice = "Call the wrapper, and not its .module or a method of that."
            else:
                cause, advice = "Every forward runs under no_sync()", "Leave no_sync() for the last micro-batch."
            message = f"{cause}, so the gradients are never averaged and each rank trains a model of its own. {advice}"
            line = self._calls.get("inner", self._calls.get("no_sync"))
            self.tell(Problem(kind=Kind.REPLICAS_DIFFER, message=message, line=line, phase="backward", step=began))

    def end_step(self) -> None:
        look, self._look, self._batch, self._calls = self._look, None, None, {}
        if look is not None and self._peers is not None:
            self._peers.leave(f"look/{self.clock.step % (2 * _SLOTS + 1)}", look.note)
            self._waiting.append(look)
            self._compare_waiting(self._peers)

    def _compare_waiting(self, peers: Peers) -> bool:
        """Returns whether none is left. Looks are compared in their order, and one that the peer skipped is dropped."""
        for peer in {peer for look in self._waiting for peer in look.peers}:
            looks = [look for look in self._waiting if peer in look.peers]
            for index, look in enumerate(looks):
                note = peers.read(peer, f"look/{look.note['step'] % (2 * _SLOTS + 1)}")
                if note is not None and note["step"] == look.note["step"]:
                    self._compare(look, note, peer, peers.rank)
                    for done in looks[: index + 1]:
                        done.peers[:] = [each for each in done.peers if each != peer]
        while self._waiting and not self._waiting[0].peers:
            self._waiting.popleft()
        return not self._waiting

    def _compare(self, look: _Look, other: dict[str, Any], peer: int, rank: int) -> None:
        self.tested = True
        own, ranks = look.note["weights"], sorted([rank, peer])
        common = [key for key in own if key in other["weights"]]
        apart = [key for key in common if _differ(own[key][0], other["weights"][key][0])]
        if not look.is_wrapped:  # only those that were once equal can be told to be replicas
            self._began_equal.update((peer, key) for key in common if key not in apart and own[key][0][1] not in (0, 1))
            apart = [key for key in apart if (peer, key) in self._began_equal]
        rates_differ = look.is_wrapped and look.note["rates"] != other["rates"]
        is_same_batch = look.note["batch"] is not None and look.note["batch"] == other["batch"]
        step = look.note["step"]
        if (began := self._count("apart", peer, step, bool(apart) or rates_differ)) is not None and not self.told:
            unsynced = [key for key in apart if _differ(own[key][1], other["weights"][key][1])]
            self._tell_apart(look, [look.weights[key] for key in apart], bool(unsynced), other["rates"], ranks, began)
        if (began := self._count("batch", peer, step, is_same_batch)) is not None:
            message = (
                f"Ranks {ranks[0]} and {ranks[1]} get the same batch in each step. Give each its own part of the data, "
                "with a DistributedSampler or a seed that depends on the rank."
            )
            self._tell(Kind.SAME_BATCH, message, look, [], ranks, began)

    def _count(self, what: str, peer: int, step: int, broken: bool) -> int | None:
        """Like `Streaks`, for steps that may be long past."""
        key = what, peer
        self._counts[key] = self._counts[key] + 1 if broken else 0
        if self._counts[key] == 1:
            self._began[key] = step
        return self._began[key] if self._counts[key] == rules.IN_A_ROW else None

    def _tell_apart(
        self, look: _Look, weights: list[Weight], unsynced: bool, rates: list[Any], ranks: list[int], began: int
    ) -> None:
        between = f"between ranks {ranks[0]} and {ranks[1]}"
        if look.note["rates"] != rates:
            text = (
                f"The learning rate differs {between}, so their weights part. Step the scheduler on every rank alike."
            )
            self._tell(Kind.REPLICAS_DIFFER, text, look, weights, ranks, began)
            return
        if unsynced:
            cause = "So do the gradients that the optimizers get: make sure that DDP wraps them, and is what is called."
        else:
            cause = "Their gradients agree, so something else writes to them, or the optimizers' states differ."
        self._tell(
            Kind.REPLICAS_DIFFER,
            lambda names: f"The values of {names} differ {between}. {cause}",
            look,
            weights,
            ranks,
            began,
        )

    def _tell(
        self, kind: Kind, message: Message, look: _Look, weights: list[Weight], ranks: list[int], began: int
    ) -> None:
        problem = Problem(
            kind=kind,
            message=message,
            line=look.line,
            phase="input" if kind is Kind.SAME_BATCH else "update",
            certain=look.is_wrapped,
            weights=weights,
            step=began,
            evidence={"ranks": ranks},
        )
        self.tell(problem)

    def end_run(self, finished: bool) -> None:
        if self._peers is not None:
            peers = self._peers
            peers.leave("ended", True)
            peers.wait_briefly(lambda: self._compare_waiting(peers) or self._have_all_ended(peers))
            self._compare_waiting(peers)

    def _have_all_ended(self, peers: Peers) -> bool:
        return all(peers.read(peer, "ended") for peer in {peer for look in self._waiting for peer in look.peers})

    def close(self) -> None:
        """At the very end, rank 0 takes over the kinds of finding that only other ranks have."""
        peers, told = self._peers, self.run.findings.told
        if peers is None:
            return
        if peers.rank:
            peers.leave("findings", [asdict(finding) for finding in told])
            return
        others = [peer for peer in range(1, peers.size) if peers.read(peer, "watching")]
        peers.wait_briefly(lambda: all(peers.read(peer, "findings") is not None for peer in others))
        for peer in others:
            for fields in peers.read(peer, "findings") or []:
                if all(finding.kind != fields["kind"] for finding in told):
                    fields |= {"names": tuple(fields["names"]), "evidence": {"ranks": [peer]} | fields["evidence"]}
                    told.append(Finding(**fields))
                    self.run.findings.unsent.append(told[-1])


def _some(peers: list[int]) -> list[int]:
    """A few from all over the job. Rank 0 is among them, so every rank is compared with it."""
    return peers[:: math.ceil(len(peers) / _MOST_PEERS) or 1]


def _summary(sample: samples.Sample) -> list[float]:
    """A projection and the size. The first changes if any element does."""
    return [float(sample @ _FACTORS), samples.rms(sample)]


def _differ(own: list[float], other: list[float]) -> bool:
    return abs(own[0] - other[0]) > drift.SAME_REPLICAS * max(own[1], other[1])
