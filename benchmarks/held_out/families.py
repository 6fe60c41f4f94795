"""Eight small architectures that no other benchmark has. Each takes a batch of four."""

import torch
from torch import nn
from torch.nn import functional


class UNet(nn.Module):
    """One level down and up again, with a skip connection."""

    def __init__(self):
        super().__init__()
        self.down, self.middle, self.last = (
            nn.Sequential(nn.Conv2d(inputs, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU())
            for inputs in (3, 8, 16)
        )
        self.up, self.head = nn.ConvTranspose2d(8, 8, 2, 2), nn.Conv2d(8, 4, 1)

    def example(self):
        return (torch.randn(4, 3, 12, 12),)

    def forward(self, image):
        skip = self.down(image)
        coarse = self.up(self.middle(functional.max_pool2d(skip, 2)))
        return (self.head(self.last(torch.cat([coarse, skip], 1))).permute(0, 2, 3, 1),)


class Anchors(nn.Module):
    """A detector with a feature pyramid. Each row has a box in pixels, then three small scores."""

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, 2, 1)
        self.head = nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1), nn.LeakyReLU(0.1), nn.Conv2d(8, 7, 1))
        self.register_buffer("centres", 80 * torch.cartesian_prod(*[torch.arange(1.0, 7)] * 2))

    def example(self):
        return (torch.randn(4, 3, 12, 12),)

    def forward(self, image):
        fine = self.fine(image).relu()
        merged = fine + functional.interpolate(self.coarse(fine).relu(), scale_factor=2.0)
        shift, size, score = self.head(merged).flatten(2).transpose(1, 2).split([2, 2, 3], -1)
        boxes = self.centres + 40 * shift.tanh(), 90 * size.exp()
        return (torch.cat([*boxes, (score - 5).sigmoid()], -1),)


class Rotary(nn.Module):
    """Attention in a sliding window, with interleaved rotary positions and two groups of keys."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(32, 32)
        angles = torch.arange(10.0)[:, None] * 100 ** -torch.linspace(0, 1, 4)
        self.register_buffer("turns", torch.stack([angles.cos(), angles.sin()]))
        self.register_buffer("window", torch.ones(10, 10).tril().triu(-3).bool())

    def example(self):
        return (torch.randn(4, 10, 32),)

    def rotated(self, x):
        (cos, sin), even, odd = self.turns, x[..., ::2], x[..., 1::2]
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).reshape(-1, 10, 8, 8).transpose(1, 2)
        q, k, v = heads.split([4, 2, 2], 1)
        k, v = (each.repeat_interleave(2, 1) for each in (self.rotated(k), v))
        mixed = functional.scaled_dot_product_attention(self.rotated(q), k, v, self.window)
        return (x + self.out(mixed.transpose(1, 2).flatten(2)),)


class Experts(nn.Module):
    """Four experts, of which a router takes two for each token."""

    def __init__(self):
        super().__init__()
        self.norm, self.router = nn.LayerNorm(16), nn.Linear(16, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 16)) for _ in range(4)
        )

    def example(self):
        return (torch.randn(4, 6, 16),)

    def forward(self, x):
        normed = self.norm(x)
        scores = self.router(normed)
        best, chosen = scores.topk(2)
        gates = torch.zeros_like(scores).scatter(-1, chosen, best.softmax(-1).to(scores.dtype))
        results = torch.stack([expert(normed) for expert in self.experts], -1)
        return (x + (results * gates[:, :, None]).sum(-1),)


class Tagger(nn.Module):
    """A GRU in both directions, which gives each word the log probabilities of nine tags."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.tags = nn.Embedding(40, 12), nn.LayerNorm(20), nn.Linear(20, 9)
        self.gru = nn.GRU(12, 10, batch_first=True, bidirectional=True)

    def example(self):
        return (torch.randint(40, (4, 5)),)

    def forward(self, words):
        return (self.tags(self.norm(self.gru(self.embed(words))[0])).log_softmax(-1),)


class Depthwise(nn.Module):
    """An inverted residual block with squeeze and excitation, as in MobileNetV3."""

    def __init__(self):
        super().__init__()
        # A bias before a batch norm would get only rounding noise, which Adam magnifies.
        first = nn.Conv2d(3, 8, 3, 2, 1, bias=False)
        self.stem = nn.Sequential(first, nn.BatchNorm2d(8), nn.Hardswish())
        depthwise = nn.Conv2d(16, 16, 5, padding=2, groups=16, bias=False)
        self.wide = nn.Sequential(nn.Conv2d(8, 16, 1), nn.ReLU6(), depthwise, nn.BatchNorm2d(16))
        self.excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 16, 1), nn.Hardsigmoid())
        self.narrow, self.classes = nn.Conv2d(16, 8, 1), nn.Linear(8, 6)

    def example(self):
        return (torch.randn(4, 3, 12, 12),)

    def forward(self, image):
        x = self.stem(image)
        wide = self.wide(x)
        return (self.classes((x + self.narrow(wide * self.excite(wide))).mean((2, 3))),)


class Vae(nn.Module):
    """A variational autoencoder. It draws its noise in float32, whatever its own dtype."""

    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(20, 24), nn.ELU(), nn.Linear(24, 12))
        self.decode = nn.Sequential(nn.Linear(6, 24), nn.Softplus(), nn.Linear(24, 20))

    def example(self):
        return (torch.rand(4, 20),)

    def forward(self, x):
        mean, log_variance = self.encode(x).chunk(2, -1)
        noise = torch.randn_like(mean.float()).to(mean.dtype)
        divergence = (mean * mean + log_variance.exp() - log_variance - 1) / 2
        return self.decode(mean + noise * (log_variance / 2).exp()).sigmoid(), divergence


class OffsetLogits(nn.Module):
    """A language model of one gated convolution, whose logits all lie near -60."""

    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(70, 24), nn.Conv1d(24, 48, 3, padding=2)
        self.norm, self.head = nn.LayerNorm(24), nn.Linear(24, 70)

    def example(self):
        return (torch.randint(70, (4, 7)),)

    def forward(self, ids):
        x = self.embed(ids)
        x = x + functional.glu(self.mix(x.transpose(1, 2))[..., :7].transpose(1, 2))
        return (3 * self.head(self.norm(x)) - 60,)


FAMILIES = {
    kind.__name__: kind
    for kind in (UNet, Anchors, Rotary, Experts, Tagger, Depthwise, Vae, OffsetLogits)
}
