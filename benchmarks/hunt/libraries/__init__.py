"""The subjects of each library. A library is imported only when its subjects are asked for."""

from benchmarks.hunt.libraries import flows, graphs, language, losses, optimizers, vision

ROUNDS = [
    [vision.timm, vision.kornia, optimizers.pytorch_optimizer],
    [graphs.torch_geometric, losses.torchmetrics, language.x_transformers, language.peft],
    [vision.diffusers, vision.monai, language.liger_kernel, language.vector_quantize_pytorch],
    [vision.torchvision, vision.vit_pytorch, losses.pytorch_metric_learning, vision.segmentation_models_pytorch],
    [
        losses.lightly,
        losses.piq,
        losses.auraloss,
        losses.entmax,
        optimizers.torch_optimizer,
        flows.nflows,
        language.sentence_transformers,
    ],
]
SUBJECTS = {each.__name__: each for libraries in ROUNDS for each in libraries}
