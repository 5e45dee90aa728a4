"""Is the real run accurate? Its gradients against the shadow's, with honest rounding as the yardstick."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradproof._gradients import diagnose
from gradproof._gradients.shadow import Point
from gradproof._numerics import measures, patterns
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._report.words import percent
from gradproof._run.subject import Results
from gradproof._shadow.recording import Leaf, Recording
from gradproof._shadow.replay import Replay, Watch, overwrite, store, store_copy
from gradproof._shadow.tape import Mark, Node, Op, Rounds, Tape, node_evidence

HARMLESS = 1e-4
"""A relative error below this is never a finding, whatever the dtype could have done."""

_MARGIN = 4.0
_GROSS = 0.25
_LOUD = 16.0
_FEW = 64
"""With fewer elements than this, one draw of rounding errors may be small by chance."""


class _Rough(Replay):
    """A replay that moves the results of some operators as rounding to a precision would; 0 is exact."""

    def __init__(self, tape: Tape, watch: Watch, positions: Iterable[int], eps: float, seed: int) -> None:
        super().__init__(tape, watch=watch)
        self._positions, self._eps = set(positions), eps
        self._generator = torch.Generator().manual_seed(seed)

    def rounded(self, value: Tensor) -> Tensor:
        if not self._eps or not measures.is_float(value.dtype) or value.layout != torch.strided:
            return value
        noise = torch.rand(value.shape, generator=self._generator, dtype=torch.float32).to(value.device)
        return torch.addcmul(value, value, noise.sub_(0.5), value=self._eps)

    def compute(self, op: Op, tensors: list[Tensor]) -> list[Tensor]:
        results = super().compute(op, tensors)
        if op.position not in self._positions or not self._eps:
            return results
        for number, (ref, result) in enumerate(zip(op.outs, results, strict=False)):
            if ref is not None and ref.dtype.is_floating_point and result.layout == torch.strided:
                results[number] = torch.where(result.to(ref.dtype) == 0, 0, result)  # underflow
        return list(map(self.rounded, results))


def check_custom_nodes(recording: Recording, nodes: list[Node], seed: int, builder: ReportBuilder) -> None:
    """Judge each custom backward on the very inputs and incoming gradients that it had in the real run."""
    if not nodes:
        return
    eps = measures.eps(recording.lowest_dtype)
    exact = _on_real_inputs(recording.tape, nodes, 0.0, seed)
    errors = {}
    for node in nodes:
        for mark in node.grad_inputs.values():
            error = 0.0 if mark.native is None else measures.distance(mark.native, exact[mark])
            own = max(eps, measures.eps(mark.ref.dtype))
            honest = 0.25 * own * measures.norm(exact[mark])
            if error > max(_MARGIN * honest, HARMLESS * measures.norm(exact[mark])):
                errors[mark] = node, error, honest
    if not errors:
        return
    floors = {mark: honest for mark, (_, _, honest) in errors.items()}
    for draw in range(8 if any(exact[mark].numel() < _FEW for mark in errors) else 1):
        rough = _on_real_inputs(recording.tape, nodes, eps, seed + draw)
        rougher = _on_real_inputs(recording.tape, nodes, eps, seed + draw, backward=True)
        for mark, (node, error, honest) in errors.items():
            cancelled = min(measures.distance(rougher[mark], exact[mark]), eps * _unsaturated(node, mark))
            moved = max(measures.distance(rough[mark], exact[mark]), cancelled)
            errors[mark] = node, error, max(honest, measures.total([floors[mark], moved]))
        errors = {mark: entry for mark, entry in errors.items() if entry[1] > _MARGIN * entry[2]}
        if not errors:
            return
    # Rounding may have put an element on the other side of a kink. Moves both ways cancel everywhere else.
    up, down = (_on_real_inputs(recording.tape, nodes, sign * _LOUD * eps, seed + 1) for sign in (1, -1))
    groups: dict[Any, list[tuple[Node, Mark, float, float]]] = {}
    for mark, (node, error, honest) in errors.items():
        kinks = measures.norm(measures.finite(up[mark] + down[mark] - 2 * exact[mark]))
        if error > _MARGIN * honest and error > 2 * kinks:
            groups.setdefault((node.name, node.defined_at), []).append((node, mark, error, honest))
    builder.findings += [_inaccurate(recording, group, exact) for group in groups.values()]


def check_whole(recording: Recording, point: Point, real: Results, seed: int, builder: ReportBuilder) -> None:
    """Judge the gradients that the user really gets, compiled or checkpointed as they are."""
    eps = measures.eps(recording.lowest_dtype)
    rows = []
    for leaf, recorded, got in zip(recording.leaves, recording.native.gradients, real.gradients, strict=True):
        exact = point.tensors[leaf.gradient] if leaf.gradient is not None else None
        if exact is None and got is not None:
            exact = torch.zeros_like(measures.wide(got))
        if exact is not None and exact.numel():
            error = measures.norm(exact) if got is None else measures.distance(got, exact)
            eager = 0.0
            if recorded is not None:
                eager = error if got is not None and _identical(got, recorded) else measures.distance(recorded, exact)
            rows.append((leaf, got, exact, error, eager))
    loudest = max((measures.rms(exact) for _, _, exact, _, _ in rows), default=0.0)

    def size(exact: Tensor) -> float:
        """A gradient that is truly zero is all rounding, so it is measured against the others."""
        return max(measures.norm(exact), 1e-3 * loudest * exact.numel() ** 0.5)

    apart = [row for row in rows if row[3] > max(_MARGIN * row[4], max(HARMLESS, _MARGIN * eps) * size(row[2]))]
    # The shadow may rightly take another path: the other sign of an eigenvector, or a gentler mask.
    ends = [(point.tensors[end.value], value) for end, value in zip(recording.outputs, real.outputs, strict=True)]
    faithful = all(measures.distance(a, b) <= 1e-3 * measures.norm(measures.finite(a)) for a, b in ends)
    comparable = faithful and eps < 1e-6 and not recording.tape.softened
    gross = [row for row in rows if comparable and row[3] > _GROSS * size(row[2])]
    if apart or gross:
        draws = 4 if any(row[2].numel() < _FEW for row in apart or gross) else 1
        roughs = [_all_rough(recording, 4 * eps, seed + draw) for draw in range(draws)]

        def unexplained(row: tuple[Leaf, Tensor | None, Tensor, float, float]) -> bool:
            mark = row[0].gradient
            moved = 0.0 if mark is None else max(measures.distance(rough[mark], row[2]) for rough in roughs)
            # In a sum that cancels in full, equal terms round alike, so their errors outgrow random ones.
            cancels = not apart and measures.norm(row[2]) < moved
            return row[3] > _MARGIN * moved * (_LOUD if cancels else 1)

        bad = [row for row in apart or gross if unexplained(row)]
        if bad and loudest + bad[0][3] > 0:
            builder.findings.append(_real_run_differs(recording, bad, bool(apart)))
            return
    total = measures.total(size(row[2]) for row in rows)
    share = measures.total(row[3] for row in rows) / total if total else 0.0
    if share > max(HARMLESS, 2 * eps) and not recording.tape.softened:
        worst = max(rows, key=lambda row: row[3] / size(row[2]))
        builder.note(
            f"Rounding in {measures.dtype_name(recording.lowest_dtype)} moves the real gradients by "
            f"{percent(share)} from the exact ones; most for {worst[0].name}, by "
            f"{percent(worst[3] / size(worst[2]))}."
        )


def _identical(a: Tensor, b: Tensor) -> bool:
    return a.layout == b.layout == torch.strided and torch.equal(a, b)


def _unsaturated(node: Node, result: Mark) -> float:
    """The size of the terms that a sound backward may subtract from one another, as a saturated softmax does.

    Cancellation among larger terms, as in a variance from raw squares, is the backward's own fault.
    """
    grads = [mark.native for mark in node.grad_outputs.values() if mark.native is not None]
    spread: float = max(1.0, torch.Size(result.ref.shape).numel() / max(1, sum(grad.numel() for grad in grads))) ** 0.5
    sizes = [size for mark in node.arguments if mark.native is not None and (size := measures.rms(mark.native))]
    gain = max([1.0, *sizes[1:]]) / min([1.0, *sizes])
    return 2 * measures.total(map(measures.norm, grads)) * spread * gain


def _straight_line(tape: Tape, node: Node) -> Iterator[int]:
    """The operators of a backward without the later rounds of its loops, whose errors pile up avoidably."""
    rounds = Rounds()
    return (op.position for op in tape.ops(node.backward) if not rounds.is_late(op))


def _on_real_inputs(tape: Tape, nodes: list[Node], eps: float, seed: int, backward: bool = False) -> dict[Mark, Tensor]:
    found: dict[Mark, Tensor] = {}
    watch: Watch = defaultdict(list)
    positions = [position for node in nodes for position in node.forward]
    positions += [position for node in nodes for position in _straight_line(tape, node) if backward]
    replay = _Rough(tape, watch, positions, eps, seed)

    def take_real(native: Tensor, target: Tensor) -> None:
        if target.layout == native.layout == torch.strided:
            overwrite(target, replay.rounded(measures.wide(native)))

    for mark in [*tape.recomputed, *(m for node in nodes for m in (*node.arguments, *node.grad_outputs.values()))]:
        if mark.native is not None:
            watch[mark].append(partial(take_real, mark.native))
    for node in nodes:
        for mark in node.grad_inputs.values():
            watch[mark].append(partial(store_copy, found, mark))
    replay.run()
    return found


def _all_rough(recording: Recording, eps: float, seed: int) -> dict[Mark, Tensor]:
    found: dict[Mark, Tensor] = {}
    marks = [leaf.gradient for leaf in recording.leaves if leaf.gradient is not None]
    watch: Watch = defaultdict(list, {mark: [partial(store, found, mark)] for mark in marks})
    _Rough(recording.tape, watch, range(len(recording.tape.entries)), eps, seed).run()
    return found


def _inaccurate(
    recording: Recording, group: list[tuple[Node, Mark, float, float]], exact: dict[Mark, Tensor]
) -> Finding:
    edges = [node.inputs[i] for node, mark, _, _ in group for i, other in node.grad_inputs.items() if other is mark]
    node, mark, error, honest = group[0]
    leaves = recording.behind(edges)
    direct = [leaf.name for leaf in leaves if edges[0] is not None and leaf.node is edges[0].node]
    assert mark.native is not None
    line = diagnose.source_of(recording.tape, node, edges[0])
    lost = percent(error / (measures.norm(exact[mark]) or error))
    return Finding(
        kind=Kind.INACCURATE_GRADIENT,
        message=f"{node.name} has the right formula but loses {lost} "
        f"to rounding, {error / (honest or error):.0f} times what {measures.dtype_name(recording.lowest_dtype)} must "
        "cost. Keep its sums and saved tensors in a wider dtype.",
        site=node.place.site,
        names=tuple(leaf.name for leaf in leaves),
        phase="backward",
        source=str(line) if line else None,
        evidence={
            "tensor": direct[0] if direct else f"the input of {node.name}",
            **measures.worst_element(mark.native, exact[mark]),
            **node_evidence([entry[0] for entry in group]),
        },
    )


def _real_run_differs(recording: Recording, rows: list[Any], eager_is_right: bool) -> Finding:
    leaf, got, exact, _, _ = max(rows, key=lambda row: row[3] / (measures.norm(row[2]) or row[3]))
    got = torch.zeros_like(exact) if got is None else got
    cause = patterns.find(got, exact, [(leaf.name, tuple(exact.shape))]).describe()
    if not eager_is_right:
        dtype = measures.dtype_name(recording.lowest_dtype)
        reason = f"the same operators are right in float64, and rounding does not explain it, so a {dtype} kernel errs"
    elif recording.tape.reentrant:
        reason = (
            "it is right without reentrant checkpointing, which needs an argument that requires a gradient and "
            "the same random draws twice. Use use_reentrant=False"
        )
    else:
        reason = (
            "it is right when the same code runs eagerly, so look at torch.compile or at what differs between calls"
        )
    return Finding(
        kind=Kind.WRONG_GRADIENT,
        message=f"In the real run the gradient of {leaf.name} {cause}: {reason}.",
        names=tuple(row[0].name for row in rows),
        phase="backward",
        evidence={"tensor": leaf.name, **measures.worst_element(got, exact), "cause": cause},
    )
