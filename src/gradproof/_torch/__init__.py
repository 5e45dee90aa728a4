"""The one door to torch's internals: every private name, patch and difference between releases, a file per subject.

The names in capitals with a `probe` are interceptions; `interception.py` explains them. Importing this package
patches nothing. A patch is in place only while a check or a recording listens.
"""

from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

from gradproof._torch.autocast import AUTOCAST_REGIONS, autocast_dtypes, no_autocast
from gradproof._torch.autograd import (
    BACKWARDS,
    NODE_HOOKS,
    BackwardKind,
    NodeHooks,
    cast_result,
    hook_first,
    is_custom,
    last_node_number,
    leaf_of,
    node_name,
    node_number,
    running_node,
)
from gradproof._torch.compiler import (
    eager,
    eager_if_compiled,
    in_compiled_function,
    is_compiled,
    is_tracing,
    uncompiled,
)
from gradproof._torch.control_flow import CONTROL_FLOW, HIGHER_ORDER_OPERATORS, raised_in_control_flow
from gradproof._torch.cuts import DETACH_IN_PLACE, EXITS, GRAD_MODE, NEW_PARAMETERS, deliberate_cut
from gradproof._torch.devices import accelerator_rng_states, has_float64, rng_state, seed_accelerator, set_rng_state
from gradproof._torch.dispatch import OPERATORS, Mode, in_transform, invisible, unobserved
from gradproof._torch.distributed import (
    TO_LOCAL,
    Sharding,
    class_name,
    data_parallel_ranks,
    is_sharded,
    local,
    resting,
    sharding,
    uses_dtensors,
)
from gradproof._torch.errors import is_in_place_on_leaf, is_missing_formula
from gradproof._torch.functions import FUNCTIONS, FunctionCall, FunctionListener, function_of, in_function_forward
from gradproof._torch.interception import Around, Interception, NotInterceptedError, inconclusive_if_blind
from gradproof._torch.jagged import jagged_values
from gradproof._torch.kernels import (
    CheckedSizes,
    cpu_matmul_is_exact,
    cpu_multiplies,
    float32_precisions,
    no_cudnn_rnn,
    plain_kernels,
)
from gradproof._torch.modules import (
    MODULE_CALLS,
    WRAPPER_NAMES,
    is_hook_table,
    is_saved,
    own_modules,
    own_parameters,
    plain_attributes,
    rebind,
    unwrapped,
    wrapper_name,
)
from gradproof._torch.operators import (
    BOOLEAN_INDEXING,
    COPIES,
    EMBEDDINGS,
    GAMMA_SAMPLER,
    ON_SYMMETRIC_MATRICES,
    SAMPLERS,
    UNSAFE_VIEW,
    Schema,
    overloads,
    schema,
)
from gradproof._torch.optimizers import NEW_OPTIMIZERS, OPTIMIZER_STEPS, SCALER_STEPS, StepHooks, running_steps
from gradproof._torch.portable import PORTABLE
from gradproof._torch.tensors import (
    has_memory,
    is_dense,
    is_strided,
    is_wrapper,
    negated_view,
    revive,
    storage_id,
    version,
    view_base,
)
from gradproof._torch.thread_state import ThreadState
from gradproof._torch.autocast import autocast_without_cache
from gradproof._torch.autograd import counted_labels, has_hooks
from gradproof._torch.compiler import COMPILED_CALLS
from gradproof._torch.distributed import default_store, is_collective, is_parallel, takes_uneven_inputs
from gradproof._torch.interception import skipped_by_compiler
from gradproof._torch.modules import no_fused_transformers, forward_hooks, is_batch_norm, is_dropout, runs_as_one_operator
from gradproof._torch.optimizers import CLEARINGS, NORM_CLIPS, SCALED_LOSSES, SCHEDULER_STEPS, SEEDINGS, UNSCALINGS, VALUE_CLIPS
from gradproof._torch.tensors import norms, stored_values
from gradproof._torch.function_modes import FunctionMode, FUNCTION_CALLS, no_function_modes

__all__ = [
    "no_fused_transformers",
    "no_function_modes",
    "autocast_without_cache",
    "counted_labels",
    "has_hooks",
    "COMPILED_CALLS",
    "default_store",
    "is_collective",
    "is_parallel",
    "takes_uneven_inputs",
    "skipped_by_compiler",
    "forward_hooks",
    "is_batch_norm",
    "is_dropout",
    "runs_as_one_operator",
    "CLEARINGS",
    "NORM_CLIPS",
    "SCALED_LOSSES",
    "SCHEDULER_STEPS",
    "SEEDINGS",
    "UNSCALINGS",
    "VALUE_CLIPS",
    "norms",
    "stored_values",
    "FunctionMode",
    "FUNCTION_CALLS",
    "AUTOCAST_REGIONS",
    "BACKWARDS",
    "BOOLEAN_INDEXING",
    "CONTROL_FLOW",
    "COPIES",
    "DETACH_IN_PLACE",
    "EMBEDDINGS",
    "EXITS",
    "FUNCTIONS",
    "GAMMA_SAMPLER",
    "GRAD_MODE",
    "HIGHER_ORDER_OPERATORS",
    "MODULE_CALLS",
    "NEW_OPTIMIZERS",
    "NEW_PARAMETERS",
    "NODE_HOOKS",
    "ON_SYMMETRIC_MATRICES",
    "OPERATORS",
    "OPTIMIZER_STEPS",
    "PORTABLE",
    "SAMPLERS",
    "SCALER_STEPS",
    "TO_LOCAL",
    "UNSAFE_VIEW",
    "WRAPPER_NAMES",
    "Around",
    "BackwardKind",
    "CheckedSizes",
    "FunctionCall",
    "FunctionListener",
    "Interception",
    "Mode",
    "NodeHooks",
    "NotInterceptedError",
    "Schema",
    "Sharding",
    "StepHooks",
    "StorageWeakRef",
    "ThreadState",
    "WeakIdKeyDictionary",
    "accelerator_rng_states",
    "autocast_dtypes",
    "cast_result",
    "class_name",
    "cpu_matmul_is_exact",
    "cpu_multiplies",
    "data_parallel_ranks",
    "deliberate_cut",
    "eager",
    "eager_if_compiled",
    "float32_precisions",
    "function_of",
    "has_float64",
    "has_memory",
    "hook_first",
    "in_compiled_function",
    "in_function_forward",
    "in_transform",
    "inconclusive_if_blind",
    "invisible",
    "is_compiled",
    "is_custom",
    "is_dense",
    "is_hook_table",
    "is_in_place_on_leaf",
    "is_missing_formula",
    "is_saved",
    "is_sharded",
    "is_strided",
    "is_tracing",
    "is_wrapper",
    "jagged_values",
    "last_node_number",
    "leaf_of",
    "local",
    "negated_view",
    "no_autocast",
    "no_cudnn_rnn",
    "node_name",
    "node_number",
    "overloads",
    "own_modules",
    "own_parameters",
    "plain_attributes",
    "plain_kernels",
    "raised_in_control_flow",
    "rebind",
    "resting",
    "revive",
    "rng_state",
    "running_node",
    "running_steps",
    "schema",
    "seed_accelerator",
    "set_rng_state",
    "sharding",
    "storage_id",
    "uncompiled",
    "unobserved",
    "unwrapped",
    "uses_dtensors",
    "version",
    "view_base",
    "wrapper_name",
]
