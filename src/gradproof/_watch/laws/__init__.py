"""The laws of training. Each hears the events of `law.Law`, and words its own findings."""

from gradproof._watch.law import Law
from gradproof._watch.laws.batches import BatchesMoveOn
from gradproof._watch.laws.clearing import GradientsAreCleared, GradientsAreUsed
from gradproof._watch.laws.clipping import ClipsAreInOrder
from gradproof._watch.laws.decay import MaskedWeightsStayPut
from gradproof._watch.laws.draws import DrawsMoveOn, EvalIsDeterministic
from gradproof._watch.laws.freshness import ForwardsSeePresentWeights
from gradproof._watch.laws.labels import LabelsFitInputs
from gradproof._watch.laws.loss import LossIsWellFormed
from gradproof._watch.laws.memory import WeightsOwnTheirMemory
from gradproof._watch.laws.micro_batches import MicroBatchesReachBackward
from gradproof._watch.laws.mixing import RowsAndPositionsStayApart
from gradproof._watch.laws.modes import ModesFitTheWork
from gradproof._watch.laws.non_finite import ValuesStayFinite
from gradproof._watch.laws.ownership import WeightsAreStepped
from gradproof._watch.laws.rates import RatesAreUseful
from gradproof._watch.laws.reach import GradientsReachWeights
from gradproof._watch.laws.replicas import ReplicasAgree
from gradproof._watch.laws.resume import StateSurvivesResume
from gradproof._watch.laws.scaling import ScalesCancel
from gradproof._watch.laws.signal import LossGivesSignal
from gradproof._watch.laws.updates import UpdatesArrive

LAWS: tuple[type[Law], ...] = (
    ValuesStayFinite,
    GradientsAreCleared,
    GradientsAreUsed,
    MicroBatchesReachBackward,
    ClipsAreInOrder,
    ScalesCancel,
    ForwardsSeePresentWeights,
    WeightsOwnTheirMemory,
    WeightsAreStepped,
    GradientsReachWeights,
    LossGivesSignal,
    UpdatesArrive,
    RatesAreUseful,
    ReplicasAgree,
    MaskedWeightsStayPut,
    StateSurvivesResume,
    ModesFitTheWork,
    EvalIsDeterministic,
    BatchesMoveOn,
    DrawsMoveOn,
    LossIsWellFormed,
    LabelsFitInputs,
    RowsAndPositionsStayApart,
)
