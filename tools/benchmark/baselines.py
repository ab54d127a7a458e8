"""Plain eager versions of the work that the peers do, on one device."""

import copy
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from f2c.precision import choose_dtype


def _half(net: nn.Module, images: Tensor, channels_last: bool = False, autocast: bool = True) -> Tensor:
    """The peers use float16 on a GPU. `channels_last` gives them f2c's memory layout, and its precision on a CPU."""
    dtype = torch.float16 if images.is_cuda else choose_dtype("auto", images.device)
    enabled = autocast and dtype != torch.float32 and (channels_last or images.is_cuda)
    with torch.autocast(images.device.type, dtype, enabled=enabled):
        return net(images if channels_last else images.contiguous()).float()


class PublishedHead:
    """A Python LRU over two layers of features, a dense logit matrix for each layer, and a full sort for outsiders."""

    def __init__(self, slots: int, dim: int, device: torch.device, scale: float = 32, margin: float = 0.4) -> None:
        self.scale, self.margin = scale, margin
        self.features = F.normalize(torch.rand(2, slots, dim, device=device), dim=2)
        self.slot_of: OrderedDict[int, int] = OrderedDict((-1 - slot, slot) for slot in range(slots))
        self.writes = [0] * slots
        self.hardest = min(max(slots // 5000, 3), 10)

    def __call__(self, probes: Tensor, labels: Tensor, gallery: Tensor, gallery_labels: Tensor) -> Tensor:
        layers, slots = [], []
        refreshed = torch.zeros(self.features.shape[1], 1, device=probes.device)
        for label in gallery_labels.tolist():
            known = label in self.slot_of
            slot = self.slot_of[label] = self.slot_of.pop(label) if known else self.slot_of.popitem(last=False)[1]
            self.writes[slot] = self.writes[slot] + 1 if known else 0
            layers.append(self.writes[slot] % 2)
            slots.append(slot)
        refreshed[[slot for slot in slots if self.writes[slot]]] = 1
        self.features.data[layers, slots] = gallery  # through .data, since an earlier view's backward is still to come
        targets = torch.tensor([self.slot_of.get(label, -1) for label in labels.tolist()], device=probes.device)
        second = refreshed * self.features[1] + (1 - refreshed) * self.features[0]
        return sum(self._loss(probes @ weights.T, targets) for weights in (self.features[0], second))

    def _loss(self, cosines: Tensor, targets: Tensor) -> Tensor:
        inside, outside, loss = (targets >= 0).nonzero()[:, 0], (targets < 0).nonzero()[:, 0], 0
        if len(inside):
            logits, own = cosines[inside], targets[inside]
            logits.scatter_(1, own[:, None], logits[torch.arange(len(own)), own][:, None] - self.margin)
            loss += F.cross_entropy(self.scale * logits, own)
        if len(outside):
            rows = cosines[outside]
            loss += rows.gather(1, rows.argsort(1, descending=True)[:, : self.hardest]).clamp(min=0).mean()
        return loss


class DenseUpdateHead(nn.Module):
    """arcface_torch's Partial FC: a sample of one big parameter, which therefore gets a dense gradient and update."""

    def __init__(
        self, classes: int, dim: int, rate: float, device: torch.device, scale: float = 64, margin: float = 0.4
    ) -> None:
        super().__init__()
        self.scale, self.margin = scale, margin
        self.weight, self.count = nn.Parameter(0.01 * torch.randn(classes, dim, device=device)), int(rate * classes)

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        weight, targets = self.weight, labels
        if self.count < len(weight):
            priority = torch.rand(len(weight)).to(labels.device)  # it draws these on the host
            priority[labels] = 2
            sample = priority.topk(self.count).indices.sort().values
            weight, targets = weight[sample], torch.searchsorted(sample, labels)
        logits = (F.normalize(embeddings) @ F.normalize(weight).T).clamp(-1, 1)
        logits[torch.arange(len(targets)), targets] -= self.margin
        return F.cross_entropy(self.scale * logits, targets)


class _Trainer:
    def __init__(self, net: nn.Module, others: list[nn.Parameter], nesterov: bool) -> None:
        parameters = [p for p in net.parameters() if p.requires_grad]
        self.net = net
        self.optimizer = torch.optim.SGD([*parameters, *others], 0.01, 0.9, weight_decay=5e-4, nesterov=nesterov)
        self.scaler = torch.amp.GradScaler(enabled=parameters[0].is_cuda, init_scale=128)

    def update(self, loss: Tensor, clip: bool) -> None:
        self.scaler.scale(loss).backward()
        if clip:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.net.parameters(), 5)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


class PublishedStep(_Trainer):
    def __init__(self, net: nn.Module, head: PublishedHead, momentum: float = 0.99) -> None:
        super().__init__(net, [], nesterov=True)
        self.head, self.momentum, self.gallery = head, momentum, copy.deepcopy(net).requires_grad_(False)

    def __call__(self, images: Tensor, labels: Tensor) -> None:
        for own, other in zip(self.gallery.parameters(), self.net.parameters(), strict=True):
            own.data = self.momentum * own.data + (1 - self.momentum) * other.data
        loss = 0
        for view in (0, 1):
            probes = F.normalize(_half(self.net, images[view::2]))
            gallery = F.normalize(_half(self.gallery, images[1 - view :: 2]))
            loss = loss + self.head(probes, labels[view::2], gallery, labels[1 - view :: 2])
        self.update(loss, clip=False)


class ArcfaceTorchStep(_Trainer):
    def __init__(self, net: nn.Module, head: nn.Module, channels_last: bool = False, autocast: bool = True) -> None:
        super().__init__(net, [head.weight], nesterov=False)
        self.head, self.channels_last, self.autocast = head, channels_last, autocast

    def __call__(self, images: Tensor, labels: Tensor) -> None:
        loss = self.head(_half(self.net, images, self.channels_last, self.autocast), labels)
        self.update(loss, clip=True)
