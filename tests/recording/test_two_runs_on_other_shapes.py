"""`diff` of two recordings that work on other shapes, or have their positions in another dtype."""

import pytest

import stepper as st

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x, angles, cache, scale):
        q, k, v = self.qkv(x).chunk(3, -1)
        q, k = (t * angles.cos().float() + t.roll(8, -1) * angles.sin().float() for t in (q, k))
        if cache:
            k, v = torch.cat([cache[0], k], 1), torch.cat([cache[1], v], 1)
        cache[:] = k, v
        is_later = torch.ones(q.shape[1], k.shape[1]).triu(k.shape[1] - q.shape[1] + 1).bool()
        scores = (q @ k.mT * scale).masked_fill(is_later, -torch.inf)
        return x + self.out(scores.softmax(-1) @ v)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Embedding(20, 16), nn.ModuleList([Layer(), Layer()])
        self.register_buffer("rates", 1 / 100 ** torch.linspace(0, 1, 8).repeat(2))

    def forward(self, ids, start=0, caches=None, dtype=torch.float32, scale=0.25):
        positions = torch.arange(start, start + ids.shape[1]).to(dtype)
        x, angles = self.embed(ids), positions[:, None] * self.rates.to(dtype)
        for layer, cache in zip(self.layers, caches or [[], []], strict=True):
            x = layer(x, angles, cache, scale)
        return x


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("length", [12, 300])
def test_positions_that_are_computed_in_bfloat16(length, autocast):
    model, ids = Decoder(), torch.randint(20, (1, length))

    def run(dtype):
        with torch.autocast("cpu", enabled=autocast and dtype == torch.bfloat16):
            return model(ids, dtype=dtype, scale=1.0)

    report = st.diff(st.record(run, (torch.float32,)), st.record(run, (torch.bfloat16,)))
    if autocast and length == 12:
        # So few positions are no worse than the rest of a bfloat16 model.
        assert report.ok, report
    else:
        assert report.cause == "it is computed in bfloat16, where the reference keeps float32"
        assert "torch.arange(start" in report.source, report


@pytest.mark.parametrize(
    ("fault", "module", "cause"),
    [
        ({}, None, None),
        ({"start": 0}, "layers.0", "which has 0 where the reference has 4"),
        ({"scale": 0.5}, "layers.0", "its attribute other is 0.5, not 0.25"),
    ],
)
def test_decoding_token_by_token(fault, module, cause):
    model, ids = Decoder(), torch.tensor([[3, 7, 3, 9, 3, 7], [1, 2, 3, 4, 5, 6]])

    def decode():
        caches = [[], []]
        model(ids[:, :4], caches=caches)
        steps = [model(ids[:, [at]], caches=caches, **{"start": at} | fault) for at in (4, 5)]
        return torch.cat(steps, 1)

    report = st.diff(st.record(lambda: model(ids)[:, 4:]), st.record(decode))
    assert (report.ok, report.module) == (not fault, module), report
    assert not fault or (cause in report.cause and report.reference["module"] == module), report


def test_a_mean_over_the_padding():
    net, ids = (
        nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8)),
        torch.tensor([[4, 5, 0], [1, 2, 3]]),
    )
    report = st.diff(lambda: net(ids[:1, :2]).mean(1)[0], lambda: net(ids).mean(1)[0])
    assert report.node == "mean" and "padding" in report.cause, report


def test_a_sample_that_is_not_in_the_batch_is_a_differing_input():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Tanh())
    alone = st.record(lambda ids: net(ids)[0], torch.tensor([[4, 6]]))
    batch = st.record(lambda ids: net(ids)[0, :2], torch.tensor([[4, 5, 0], [1, 2, 3]]))
    report = st.diff(alone, batch)
    assert report.differing_inputs == ["ids"], report
    assert "ids, which has 5 where the reference has 6" in report.cause


def test_a_module_that_is_made_on_the_spot_belongs_to_its_caller():
    class Inner(nn.Module):
        def forward(self, x):
            return nn.Tanh()(x)

    assert st.record(nn.Sequential(Inner()), torch.ones(2)).graph.get("tanh").node.module == "0"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("family", "attention"), [("gpt2", "eager"), ("llama", "sdpa")])
def test_a_cache_and_left_padding_in_transformers(family, attention):
    pytest.importorskip("transformers")
    from benchmarks import two_runs

    model, ids = two_runs.build(family, attention), two_runs.tokens(2, 7)
    cases = [
        *two_runs.with_and_without_a_cache(family, model, ids),
        *two_runs.alone_and_padded(family, model, ids, "left"),
    ]
    for number, case in enumerate(cases):
        runs = st.record(case.reference), st.record(case.candidate)
        report = st.diff(*runs[:: (-1) ** number])
        assert two_runs.outcome(case, report) is None, f"{case.name}: {report}"


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("is_masked", [True, False])
def test_torchs_own_encoder_on_a_padded_batch(is_masked):
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2
    ).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])

    @torch.no_grad()
    def encode(x, padding):
        return encoder(x.tanh(), src_key_padding_mask=padding if is_masked else None)[-1, :3]

    report = st.diff(lambda: encode(x[1:, :3], padding[1:, :3]), lambda: encode(x, padding))
    assert (report.ok, report.module) == (is_masked, None if is_masked else "layers.0"), report


def test_a_packed_sequence_is_replayed():
    lstm, x = nn.LSTM(4, 4, batch_first=True), torch.randn(2, 5, 4)

    def packed():
        sequence = nn.utils.rnn.pack_padded_sequence(x, [3, 5], True, enforce_sorted=False)
        padded, lengths = nn.utils.rnn.pad_packed_sequence(lstm(sequence)[0], True)
        return (padded.sum(1) / lengths[:, None])[0]

    report = st.diff(lambda: lstm(x[:1, :3])[0].mean(1)[0], packed)
    assert report.ok, report


@pytest.mark.parametrize(
    ("fault", "op", "cause"),
    [("causal", "scaled_dot_product", ""), ("position", "mul", "has 0 where the reference has 4")],
)
def test_a_cached_step_that_acts_as_the_first(fault, op, cause):
    torch.manual_seed(0)
    project, out, x = nn.Linear(8, 24), nn.Linear(8, 8), torch.randn(3, 5, 8)

    def rotate(values, start):
        angles = torch.arange(start, start + values.shape[2])[:, None] * torch.linspace(1, 0.1, 4)
        a, b = values.chunk(2, -1)
        return torch.cat(
            [a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1
        )

    def layer(x, past=(), start=0, is_causal=True):
        q, k, v = project(x)[:, None].chunk(3, -1)
        q, k = rotate(q, start), rotate(k, start)
        if past:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
        return (x + out(mixed[:, 0])).tanh()[:, -1], (k, v)

    def cached(fault):
        start = 0 if fault == "position" else 4
        return layer(x[:, 4:], layer(x[:, :4])[1], start, fault == "causal")[0]

    assert st.diff(lambda: layer(x)[0], lambda: cached(None)).ok
    report = st.diff(lambda: layer(x)[0], lambda: cached(fault))
    assert report.node.startswith(op) and cause in (report.cause or ""), report
