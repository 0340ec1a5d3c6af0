"""Small models to capture. Each function is a factory that returns (module, example inputs)."""

import torch
from torch import nn


class Bottleneck(nn.Module):
    def __init__(self, channels, inner, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(channels, inner, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(inner)
        self.conv2 = nn.Conv2d(inner, inner, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(inner)
        self.conv3 = nn.Conv2d(inner, 4 * inner, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(4 * inner)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = nn.Identity()
        if channels != 4 * inner:
            projection = nn.Conv2d(channels, 4 * inner, 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(4 * inner))

    def forward(self, x):
        y = self.relu(self.bn1(self.conv1(x)))
        y = self.bn3(self.conv3(self.relu(self.bn2(self.conv2(y)))))
        y += self.downsample(x)
        return self.relu(y)


class ResNet(nn.Module):
    def __init__(self, depths):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        channels = 64
        for stage, depth in enumerate(depths):
            blocks = nn.Sequential()
            for block in range(depth):
                blocks.append(Bottleneck(channels, 64 << stage, 2 if stage and not block else 1))
                channels = 256 << stage
            self.add_module(f"layer{stage + 1}", blocks)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(channels, 1000)

    def forward(self, x):
        *features, head = self.children()
        for part in features:
            x = part(x)
        return head(x.flatten(1))


class UNet(nn.Module):
    def __init__(self, channels, width, levels):
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv2d(channels, width, 3, padding=1), nn.GroupNorm(2, width), nn.SiLU(inplace=True)
        )
        if levels:
            self.inner = UNet(width, 2 * width, levels - 1)
            self.up = nn.ConvTranspose2d(2 * width, width, 2, 2)
            self.mix = nn.Conv2d(2 * width, width, 3, padding="same")

    def forward(self, x):
        x = self.down(x)
        if not hasattr(self, "inner"):
            return x
        below = self.up(self.inner(nn.functional.max_pool2d(x, 2)))
        return self.mix(torch.cat([x, below], 1)).relu()


def resnet50():
    return ResNet((3, 4, 6, 3)), torch.zeros(2, 3, 64, 64)


def unet():
    return UNet(3, 8, 2), torch.zeros(2, 3, 32, 32)


def encoder():
    block = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(block, 2, enable_nested_tensor=False), torch.zeros(2, 32, 64)


def mlp():
    """Returns no example."""
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))


def _tokens(batch=2, length=32):
    ids = torch.ones(batch, length, dtype=torch.long)
    return {"input_ids": ids, "labels": ids.clone()}


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 200, "n_positions": 64}
    rest = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "use_cache": False}
    return GPT2LMHeadModel(GPT2Config(**sizes, **rest)), _tokens()


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 160, "vocab_size": 200}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    inputs = _tokens() | {"attention_mask": torch.ones(2, 32, dtype=torch.long)}
    return LlamaForCausalLM(LlamaConfig(**sizes, **counts, use_cache=False)), inputs


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 64, "intermediate_size": 128, "image_size": 32, "patch_size": 4}
    config = ViTConfig(**sizes, num_hidden_layers=2, num_attention_heads=4)
    return ViTForImageClassification(config), {"pixel_values": torch.zeros(2, 3, 32, 32)}


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_heads": 4, "vocab_size": 200}
    rest = {"num_layers": 2, "dropout_rate": 0.0, "use_cache": False, "decoder_start_token_id": 0}
    return T5ForConditionalGeneration(T5Config(**sizes, **rest)), _tokens()
