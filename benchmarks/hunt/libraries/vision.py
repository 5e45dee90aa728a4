"""Layers, losses and models for images."""

import contextlib
import importlib
import pkgutil
from functools import partial

import torch

from benchmarks.hunt.subjects import (
    ROWS,
    Subject,
    functions,
    given,
    guess,
    integers,
    layers,
    normal,
    public,
    uniform,
    without_downloads,
)


def timm():
    import timm
    import timm.layers
    import timm.loss

    table = {
        "in_channels in_chs in_features channels dim num_channels num_features normalized_shape in_chans": 32,
        "out_channels out_chs out_features embed_dim hidden_features": 32,
        "kernel_size": 3,
        "num_classes": 5,
        "num_groups num_heads": 4,
        "feat_size window_size": (8, 8),
        "x input": [normal(ROWS, 32, 8, 8), normal(ROWS, 8, 32), normal(ROWS, 3, 32, 32)],
    }
    losses = {"x y": normal(6, 5), "target": [integers(5, 6), uniform(6, 5, grad=False)]}
    models = timm.list_models("test_*")
    return [
        *layers(timm.layers, table),
        *layers(timm.loss, losses, "whole"),
        *(given(name, partial(timm.create_model, name, num_classes=5), normal(ROWS, 3, 32, 32)) for name in models),
    ]


def kornia():
    import kornia

    image = [uniform(ROWS, 3, 12, 12), uniform(ROWS, 1, 12, 12), uniform(ROWS, 4, 12, 12), uniform(ROWS, 1, 6, 8, 8)]
    table = {
        "x input image img tensor img1 img2 data": image,
        "kernel_size window_size ksize": [3, (3, 3)],
        "sigma sigma_space sigma1": [(1.2, 1.2), 1.2],
        "sigma_color brightness_factor contrast_factor saturation_factor hue_factor gamma alpha factor": 0.7,
        "angle": 30.0,
        "direction": 0.5,
        "mean std": 0.5,
        "pred": [normal(ROWS, 4, 8, 8)],
        "target": [integers(4, ROWS, 8, 8), uniform(ROWS, 4, 8, 8, grad=False)],
    }
    rotations = {
        "axis_angle points points_1 points_2": normal(6, 3),
        "quaternion": normal(6, 4),
        "rotation_matrix": lambda: kornia.geometry.axis_angle_to_rotation_matrix(torch.randn(6, 3)).requires_grad_(),
        "tensor x y rho phi roll pitch yaw w z": uniform(6),
    }
    return [
        *(each for part in (kornia.color, kornia.filters, kornia.enhance) for each in layers(part, table)),
        *layers(kornia.losses, table, "whole"),
        *functions(kornia.geometry.conversions, rotations),
    ]


def diffusers():
    from diffusers import AutoencoderKL, AutoencoderTiny, UNet2DModel, VQModel
    from diffusers.models import activations, attention, downsampling, embeddings, normalization, resnet, upsampling

    table = {
        "dim dim_in dim_out channels in_channels out_channels embedding_dim conditioning_embedding_dim embed_dim": 32,
        "time_embed_dim hidden_size in_features query_dim num_channels inner_dim out_dim in_dim inp_channels": 32,
        "num_attention_heads num_groups num_classes": 2,
        "attention_head_dim": 16,
        "kernel_size": 3,
        "eps": 1e-5,
        "dropout_prob": 0.1,
        "x hidden_states sample input_tensor inputs caption image_embeds": [
            normal(ROWS, 8, 32),
            normal(ROWS, 32, 8, 8),
            normal(ROWS, 32),
        ],
        "emb temb conditioning_embedding": [normal(ROWS, 32), normal(ROWS, 512)],
    }
    parts = activations, attention, downsampling, upsampling, embeddings, normalization, resnet
    small = {"block_out_channels": (8,), "norm_num_groups": 4}
    unet = partial(UNet2DModel, down_block_types=["AttnDownBlock2D"], up_block_types=["AttnUpBlock2D"], **small)
    image = normal(ROWS, 3, 8, 8)
    return [
        *{each.name: each for part in parts for each in layers(part, table)}.values(),
        given("UNet2DModel", unet, image, integers(100, ROWS)),
        given("AutoencoderKL", partial(AutoencoderKL, **small), image),
        given("VQModel", partial(VQModel, **small), image),
        given("AutoencoderTiny", AutoencoderTiny, image),
    ]


def monai():
    from monai import losses
    from monai.networks import blocks
    from monai.networks import layers as parts

    table = {
        "spatial_dims": 2,
        "in_channels out_channels n_chns_1 n_chns_2 n_chns_3 channels num_channels in_chns out_chns": 8,
        "hidden_size mlp_dim dim": 8,
        "num_heads scale_factor": 2,
        "kernel_size": 3,
        "stride sigma": 1,
        "norm_name": "instance",
        "x inp input": [normal(ROWS, 8, 6, 6), normal(ROWS, 6, 8)],
    }
    pairs = {
        "spatial_dims": 2,
        "input pred y_pred": uniform(ROWS, 2, 12, 12),
        "target y_true": [lambda: (uniform(ROWS, 2, 12, 12, grad=False)() > 0.5).float()],
    }
    found = [*layers(blocks, table), *layers(parts, table), *layers(losses, pairs, "whole")]
    return without_downloads(found, "FCN MCFCN PerceptualLoss")


def torchvision():
    from torchvision import ops
    from torchvision.transforms.v2 import functional

    def boxes():
        corner = 6 * uniform(5, 2)()
        return torch.cat([corner, corner + 1 + 4 * uniform(5, 2)()], 1).detach().requires_grad_()

    table = {
        "in_channels out_channels input_channels num_features": 4,
        "squeeze_channels": 2,
        "hidden_channels": [[8, 4]],
        "kernel_size output_size block_size": 3,
        "p": 0.2,
        "mode": "row",
        "spatial_scale": 1.0,
        "sampling_ratio": 2,
        "x input": [normal(ROWS, 4, 12, 12), normal(ROWS, 4)],
        "boxes boxes1 boxes2": boxes,
        "rois": lambda: torch.cat([torch.zeros(5, 1), boxes().detach()], 1),
        "offset": normal(ROWS, 18, 10, 10),
        "inputs": normal(6, 4),
        "targets": uniform(6, 4, grad=False),
    }
    transforms = {
        "inpt": uniform(ROWS, 3, 12, 12),
        "brightness_factor contrast_factor saturation_factor sharpness_factor gamma threshold": 0.7,
        "hue_factor": 0.1,
        "size output_size": [[7, 9]],
        "kernel_size padding": [[3, 3]],
        "angle": 20.0,
        "top left": 2,
        "height width": 6,
        "mean std": [[0.4, 0.5, 0.6]],
    }
    return [*layers(ops, table, "whole"), *functions(ops, table), *functions(functional, transforms, "rows")]


def vit_pytorch():
    import vit_pytorch

    table = {
        "image_size": 16,
        "patch_size": 4,
        "num_classes": 5,
        "dim mlp_dim": 16,
        "depth cls_depth": 1,
        "heads": 2,
        "img x images": normal(ROWS, 3, 16, 16),
    }
    found = []
    for part in pkgutil.iter_modules(vit_pytorch.__path__):
        with contextlib.suppress(ImportError):  # some need further packages
            module = importlib.import_module(f"vit_pytorch.{part.name}")
            found += [
                Subject(f"{part.name}.{name}", partial(guess, each, table))
                for name, each in public(module)
                if each.__module__ == module.__name__ and "ViT" in name
            ]
    return found


def segmentation_models_pytorch():
    from segmentation_models_pytorch import losses

    table = {
        "mode": "multiclass",
        "y_pred": normal(ROWS, 4, 8, 8),
        "y_true": [integers(4, ROWS, 8, 8), lambda: (uniform(ROWS, 4, 8, 8, grad=False)() > 0.5).float()],
    }
    return layers(losses, table, "whole")
