"""Vision transformers (Dosovitskiy et al., 2021), as arcface_torch sizes them and with its state-dict keys."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from f2c.backbones.layers import FinalLinear
from f2c.errors import UserError

PATCH, _HEADS = 9, 8


class Shape(NamedTuple):
    width: int
    depth: int
    drop_path: float  # the chance that the last block's branches are skipped; it falls to 0 at the first
    mask: float  # the share of the patches that training hides


SHAPES = {
    "vit_t": Shape(256, 12, 0.1, 0.1),
    "vit_s": Shape(512, 12, 0.1, 0.1),
    "vit_b": Shape(512, 24, 0.1, 0.1),
    "vit_l": Shape(768, 24, 0.05, 0.05),
}


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.proj = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        heads = self.qkv(tokens).unflatten(2, (3 * _HEADS, -1)).transpose(1, 2).chunk(3, 1)
        attended = F.scaled_dot_product_attention(heads[0], heads[1], heads[2])  # [n, heads, tokens, width / heads]
        return self.proj(attended.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, drop_path: float) -> None:
        super().__init__()
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(width), Attention(width), nn.LayerNorm(width)
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)})
        self.drop_path = drop_path

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self._sometimes(self.attn(self.norm1(tokens)))
        return tokens + self._sometimes(self.mlp["fc2"](F.relu6(self.mlp["fc1"](self.norm2(tokens)))))

    def _sometimes(self, branch: Tensor) -> Tensor:
        """Drop path: in training, some images do without the branch, and the others' makes up for that."""
        if not (self.training and self.drop_path):
            return branch
        return branch * F.dropout(torch.ones_like(branch[:, :1, :1]), self.drop_path)


class ViT(nn.Module):
    def __init__(self, shape: Shape, dim: int, size: tuple[int, int]) -> None:
        super().__init__()
        width, patches = shape.width, (size[0] // PATCH) * (size[1] // PATCH)
        if not patches:
            raise UserError(f"data.size: a ViT's patches are {PATCH} pixels, which {size} cannot hold. Raise it.")
        self.shown, self.patches = max(1, int(patches * (1 - shape.mask))), patches
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, PATCH, PATCH)})
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, patches, width))
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, width), requires_grad=self.shown < patches)
        self.blocks = nn.Sequential(
            *(Block(width, shape.drop_path * i / (shape.depth - 1)) for i in range(shape.depth))
        )
        self.norm = nn.LayerNorm(width)
        self.feature = nn.Sequential(
            *(nn.Linear(patches * width, width, bias=False), nn.BatchNorm1d(width, eps=2e-5)),
            *(FinalLinear(width, dim, bias=False), nn.BatchNorm1d(dim, eps=2e-5)),
        )
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patch_embed["proj"](images).flatten(2).transpose(1, 2) + self.pos_embed
        masking = self.training and self.shown < self.patches
        return self.feature((self._masked(tokens) if masking else self.norm(self.blocks(tokens))).flatten(1))

    def _masked(self, tokens: Tensor) -> Tensor:
        """Only some of each image's patches go through the blocks. The mask token stands in for the others."""
        chosen = torch.rand_like(tokens[:, :, :1]).argsort(1)[:, : self.shown].expand(-1, -1, tokens.shape[2])
        encoded = self.norm(self.blocks(tokens.gather(1, chosen)))
        return self.mask_token.to(encoded.dtype).expand_as(tokens).scatter(1, chosen, encoded)
