"""Eight kinds of model, each a small PyTorch module with seeded weights, and its inputs."""

import torch
import transformers
from torch import nn


class Encoder(nn.Module):
    """BERT, on a batch with padding."""

    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
        config = transformers.BertConfig(vocab_size=99, num_hidden_layers=2, **sizes)
        self.bert = transformers.BertModel(config)

    def example(self):
        return torch.randint(99, (2, 9)), (torch.arange(9) < torch.tensor([[9], [6]])).long()

    def forward(self, ids, mask):
        result = self.bert(ids, mask)
        return result.last_hidden_state, result.pooler_output


class Decoder(nn.Module):
    """Llama, which takes the keys and values of five tokens and returns those of eight."""

    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(vocab_size=99, **sizes, **heads)
        self.llama = transformers.LlamaForCausalLM(config)

    def example(self):
        return torch.randint(99, (1, 3)), torch.randn(2, 1, 2, 5, 8), torch.randn(2, 1, 2, 5, 8)

    def forward(self, ids, keys, values):
        cache = transformers.DynamicCache()
        for layer in range(2):
            cache.update(keys[layer], values[layer], layer)
        logits = self.llama(ids, past_key_values=cache).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


class T5(nn.Module):
    """T5's encoder and decoder, in float16."""

    def __init__(self):
        super().__init__()
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4, "num_layers": 1}
        config = transformers.T5Config(vocab_size=99, feed_forward_proj="gated-gelu", **sizes)
        self.t5 = transformers.T5ForConditionalGeneration(config).half()

    def example(self):
        mask = (torch.arange(7) < torch.tensor([[7], [5]])).long()
        return torch.randint(99, (2, 7)), mask, torch.randint(99, (2, 3))

    def forward(self, ids, mask, started):
        return (self.t5(ids, mask, decoder_input_ids=started, use_cache=False).logits,)


class Cnn(nn.Module):
    """A ResNet with bottlenecks."""

    def __init__(self):
        super().__init__()
        sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 2]}
        config = transformers.ResNetConfig(num_labels=10, **sizes)
        self.resnet = transformers.ResNetForImageClassification(config)

    def example(self):
        return (torch.randn(2, 3, 32, 32),)

    def forward(self, image):
        return (self.resnet(image).logits,)


class Detector(nn.Module):
    """A head like YOLO's. Its one output has boxes in pixels beside scores of about 0.02."""

    def __init__(self):
        super().__init__()

        def branch(channels):
            stem = nn.Conv2d(8, 12, 3, padding=1, bias=False), nn.BatchNorm2d(12), nn.SiLU()
            return nn.Sequential(*stem, nn.Conv2d(12, channels, 1))

        self.boxes, self.classes = branch(4 * 8), branch(5)
        self.register_buffer("centres", torch.cartesian_prod(*[torch.arange(6.0) + 0.5] * 2))
        self.register_buffer("bins", torch.arange(8.0))

    def example(self):
        return (torch.randn(1, 8, 6, 6),)

    def forward(self, features):
        spread = self.boxes(features).flatten(2).transpose(1, 2).reshape(1, 36, 4, 8)
        before, after = (spread.softmax(-1) @ self.bins).chunk(2, -1)
        boxes = torch.cat([self.centres - before, self.centres + after], -1) * 64
        scores = (self.classes(features) - 4).sigmoid().flatten(2).transpose(1, 2)
        return (torch.cat([boxes, scores], -1),)


class Speech(nn.Module):
    """wav2vec 2.0, from a waveform to the scores of letters."""

    def __init__(self):
        super().__init__()
        config = transformers.Wav2Vec2Config(
            hidden_size=32,
            intermediate_size=48,
            num_hidden_layers=1,
            num_attention_heads=4,
            conv_dim=(12, 12),
            conv_kernel=(10, 3),
            conv_stride=(5, 2),
            num_conv_pos_embeddings=8,
            num_conv_pos_embedding_groups=2,
        )
        self.wav2vec = transformers.Wav2Vec2ForCTC(config)

    def example(self):
        return (torch.randn(1, 200),)

    def forward(self, waveform):
        return (self.wav2vec(waveform).logits,)


class Trees(nn.Module):
    """Six trees of depth three, walked with gathers. Node `n` leads to `2n + 1` or `2n + 2`."""

    COUNT, DEPTH, FORKS = 6, 3, 7

    def __init__(self):
        super().__init__()
        self.scale = nn.BatchNorm1d(5)
        self.register_buffer("features", torch.randint(5, (self.COUNT * self.FORKS,)))
        self.register_buffer("thresholds", torch.randn(self.COUNT * self.FORKS) / 2)
        self.leaves = nn.Embedding(self.COUNT * (self.FORKS + 1), 3)

    def example(self):
        # Whole eighths are the same in float16.
        return ((torch.randn(16, 5) * 8).round() / 8,)

    def forward(self, rows):
        rows, trees = self.scale(rows), torch.arange(self.COUNT)
        node = torch.zeros(len(rows), self.COUNT, dtype=torch.long)
        for _ in range(self.DEPTH):
            fork = trees * self.FORKS + node
            node = 2 * node + 1 + (rows.gather(1, self.features[fork]) > self.thresholds[fork])
        return (self.leaves(trees * (self.FORKS + 1) + node - self.FORKS).sum(1),)


class Loops(nn.Module):
    """A gated recurrence. Scripted, it is exported as a `Loop`, and otherwise step by step."""

    def __init__(self):
        super().__init__()
        self.embed, self.read = nn.Linear(6, 12), nn.Linear(12, 4)
        self.gate, self.update, self.norm = nn.Linear(24, 12), nn.Linear(24, 12), nn.LayerNorm(12)

    def example(self):
        return (torch.randn(5, 3, 6),)

    def forward(self, steps):
        embedded = self.embed(steps)
        state = torch.zeros_like(embedded[0])
        for step in range(embedded.size(0)):
            both = torch.cat([embedded[step], state], 1)
            gate = self.gate(both).sigmoid()
            state = self.norm(gate * state + (1 - gate) * self.update(both).tanh())
        return (self.read(state),)


FAMILIES = {
    "encoder": Encoder,
    "decoder with a cache": Decoder,
    "T5 in float16": T5,
    "CNN": Cnn,
    "detector's head": Detector,
    "speech model": Speech,
    "tree ensemble": Trees,
    "model with loops": Loops,
}


@torch.no_grad()
def build(family, seed=0, families=FAMILIES):
    """A family's module and its inputs."""
    torch.manual_seed(seed)
    module = families[family]().eval()
    # A new model's biases are 0 and its scales 1. A trained one has no such idle steps.
    for name, weight in module.state_dict(keep_vars=True).items():
        if name.endswith(("weight", "bias", "running_mean", "running_var")):
            weight += 0.1 * torch.randn_like(weight)
    return module.requires_grad_(False), module.example()
