"""Models of `transformers`, exported by both of PyTorch's exporters, with inputs of two sizes.

A small one has the same architecture and random weights. A real one is downloaded.
"""

import contextlib
import functools
import io
import re
import warnings
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
import transformers as hf
from huggingface_hub import hf_hub_download

from test.common import normal


def tokens(*shape):
    return np.random.default_rng(shape).integers(3, 90, shape)


def padding(rows, length):
    """The last row is three shorter."""
    mask = np.ones((rows, length), np.int64)
    mask[-1, -3:] = 0
    return mask


def _text(rows, length):
    return {"input_ids": tokens(rows, length), "attention_mask": padding(rows, length)}


def _image(rows, height, width):
    return {"pixel_values": normal(rows, 3, height, width)}


def _speech(config, rows, length):
    features = normal(rows, config.num_mel_bins, 2 * config.max_source_positions)
    text = {f"decoder_{name}": x for name, x in _text(rows, length).items()}
    return {"input_features": features, **text}


def _small_resnet(**options):
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]}
    return hf.ResNetConfig(layer_type="bottleneck", **sizes, **options)


_ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_BOTH = {"d_model": 32} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
}
_IDS = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}


class Recipe(NamedTuple):
    kind: str  # its class
    repository: str
    small: object  # makes the small one's config
    inputs: object  # from a config, two dicts of arrays; the axes in which they differ are open
    outputs: tuple = ("logits",)
    options: dict = {}  # noqa: RUF012
    attention: str | None = None


RECIPES = {
    "resnet": Recipe(
        "ResNetForImageClassification",
        "microsoft/resnet-50",
        _small_resnet,
        lambda _: [_image(2, 64, 96), _image(3, 45, 51)],
    ),
    "bert": Recipe(
        "BertForSequenceClassification",
        "google-bert/bert-base-uncased",
        lambda: hf.BertConfig(vocab_size=99, **_ENCODER),
        lambda _: [_text(2, 9), _text(3, 70)],
    ),
    "vit": Recipe(
        "ViTForImageClassification",
        "google/vit-base-patch16-224",
        lambda: hf.ViTConfig(image_size=32, patch_size=8, **_ENCODER),
        lambda config: [_image(n, config.image_size, config.image_size) for n in (2, 1)],
    ),
    "detr": Recipe(
        "DetrForObjectDetection",
        "facebook/detr-resnet-50",
        lambda: hf.DetrConfig(backbone_config=_small_resnet(), num_queries=5, **_BOTH),
        lambda _: [_image(2, 96, 128), _image(1, 131, 77)],
        ("logits", "pred_boxes"),
    ),
    "whisper": Recipe(
        "WhisperForConditionalGeneration",
        "openai/whisper-tiny",
        lambda: hf.WhisperConfig(vocab_size=99, max_source_positions=20, **_BOTH, **_IDS),
        lambda config: [_speech(config, 2, 5), _speech(config, 1, 11)],
        options={"use_cache": False},
    ),
    "t5": Recipe(
        "T5ForConditionalGeneration",
        "google-t5/t5-small",
        lambda: hf.T5Config(vocab_size=99, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4),
        lambda _: [
            _text(2, 9) | {"decoder_input_ids": tokens(2, 5)},
            _text(3, 70) | {"decoder_input_ids": tokens(3, 12)},
        ],
        options={"use_cache": False},
        attention="eager",  # the newer exporter fails on its fused attention
    ),
}


def _real_detr():
    """Its backbone is `timm`'s ResNet-50, whose weights this gives to that of `transformers`."""
    repository, backbone = RECIPES["detr"].repository, hf.ResNetConfig(out_features=["stage4"])
    config = hf.DetrConfig(backbone_config=backbone, num_labels=91)
    model = hf.DetrForObjectDetection.from_pretrained(repository, config=config)
    names = {
        r"^model.backbone.conv_encoder.model.": "",
        r"^(conv|bn)1": r"embedder.embedder.\1",
        r"layer(\d)": lambda x: f"encoder.stages.{int(x[1]) - 1}.layers",
        r"(conv|bn)(\d)": lambda x: f"layer.{int(x[2]) - 1}.{x[1]}",
        r"downsample.(\d)": lambda x: f"shortcut.{['conv', 'bn'][int(x[1])]}",
        r"\.conv\.": ".convolution.",
        r"\.bn\.": ".normalization.",
    }
    stored = safetensors.torch.load_file(hf_hub_download(repository, "model.safetensors"))
    weights = {
        functools.reduce(lambda key, rule: re.sub(*rule, key), names.items(), key): x
        for key, x in stored.items()
        if "backbone" in key
    }
    model.model.backbone.model.load_state_dict(weights)
    return model


class Exportable(torch.nn.Module):
    """It takes its inputs in order, and gives a tuple."""

    def __init__(self, name, real=False):
        super().__init__()
        self.recipe = recipe = RECIPES[name]
        torch.manual_seed(0)
        kind, settings = getattr(hf, recipe.kind), {"attn_implementation": recipe.attention}
        if real and name == "detr":
            self.model = _real_detr()
        elif real:
            self.model = kind.from_pretrained(recipe.repository, **settings)
        else:
            self.model = kind._from_config(recipe.small(), **settings)
            for parameter in self.model.parameters():  # an exporter merges those that are equal
                parameter.data += 0.1 * torch.randn_like(parameter)
        self.examples = recipe.inputs(self.model.config)
        self.eval()

    def forward(self, *inputs):
        given = dict(zip(self.examples[0], inputs, strict=True))
        results = self.model(**given, **self.recipe.options)
        return tuple(results[name] for name in self.recipe.outputs)

    def export(self, path, dynamo, **options):
        first, second = self.examples
        axes = {
            name: [axis for axis, n in enumerate(x.shape) if n != second[name].shape[axis]]
            for name, x in first.items()
        }
        if dynamo:
            shapes = tuple(dict.fromkeys(x, torch.export.Dim.DYNAMIC) for x in axes.values())
            options["dynamic_shapes"] = (shapes,)
        else:
            options["dynamic_axes"] = axes
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            torch.onnx.export(
                self,
                tuple(map(torch.from_numpy, first.values())),
                path,
                input_names=list(first),
                output_names=list(self.recipe.outputs),
                dynamo=dynamo,
                **options,
            )
        return path
