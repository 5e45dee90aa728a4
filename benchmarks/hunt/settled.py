"""The verdicts other than a pass that are right, and why."""

import re

THEIRS = "their fault"
MEANT = "deliberate"

# The library, a regular expression for the subjects, the checks, the cause and the reason.
SETTLED = [
    ("pytorch_optimizer", "SaRA", "watch", MEANT, "It trains only weights under 1e-3, and this model has none."),
    ("torch_geometric", "PointTransformerConv", "check", THEIRS, "By default the softmax removes lin_dst."),
    ("x_transformers", "attn_hard", "check", MEANT, "A straight-through estimator."),
    ("x_transformers", "num_residual_streams", "check", MEANT, "At first the streams are equal, and a norm follows."),
    ("peft", "C3AConfig", "check", THEIRS, "The gradient of the input is wrong."),
    ("peft", "LilyConfig", "invariants", MEANT, "The router averages over the whole batch."),
    ("peft", "OSFConfig", "check", MEANT, "Hooks project the gradients."),
    ("peft", "OSFConfig", "compare", THEIRS, "A deep copy loses those hooks."),
    ("peft", "use_dora", "check", MEANT, "DoRA detaches the norm."),
    ("vector_quantize_pytorch", "(Residual)?(FSQ|SimVQ)|ResidualLFQ", "check", MEANT, "Straight-through estimators."),
    ("vector_quantize_pytorch", "VectorQuantize", "check", MEANT, "The rotation trick holds its rotation constant."),
    ("liger_kernel", "LigerCrossEntropyLoss", "check", THEIRS, "It overwrites the logits, to save memory."),
    ("liger_kernel", "LigerFusedLinearCrossEntropyLoss", "check", THEIRS, "A second backward is wrong."),
    ("liger_kernel", "LigerJSD|LigerTVDLoss", "check", MEANT, "The target gets no gradient."),
    ("diffusers", "ResnetBlock2D", "check", MEANT, "With one channel in each group, the norm removes the embedding."),
    ("diffusers", "VQModel", "check", MEANT, "A straight-through estimator."),
    ("pytorch_metric_learning", "CircleLoss", "check", MEANT, "The weights of the pairs are detached."),
    ("pytorch_metric_learning", "DynamicSoftMarginLoss", "check compare", THEIRS, "It keeps the last step's graph."),
    ("pytorch_metric_learning", "P2SGradLoss", "check", MEANT, "It normalises its weight through .data."),
    ("pytorch_metric_learning", "P2SGradLoss", "compare", THEIRS, "In bfloat16 its own assertion fails."),
    ("torchvision", "complete_box_iou(_loss)?", "check", MEANT, "The trade-off factor is a constant."),
    ("torchvision", "gaussian_noise", "invariants", MEANT, "It adds noise."),
    ("lightly", "DCLWLoss|MACLLoss|P?MSNLoss|TiCoLoss", "check", MEANT, "Targets, weights or statistics are detached."),
    ("nflows", "ActNorm", "check invariants", MEANT, "Its first batch in train mode sets its weights."),
]


def cause(library, name, check):
    for of_library, pattern, checks, found, _ in SETTLED:
        if of_library == library and re.fullmatch(pattern, name) and check in checks.split():
            return found
    return None
