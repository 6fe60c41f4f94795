"""Replays of what others wrote: transformers' architectures, and torch's own operator database."""

import copy
import random
import warnings
from collections import Counter

import torch
import transformers
from torch.utils import _pytree as pytree

import stepper as st
from benchmarks.measuring import Row

_SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 64,
    "embedding_size": 32,
    "word_embed_proj_dim": 32,
    "ffn_dim": 32,
    "hidden_dim": 32,
    "rotary_dim": 4,
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 32,
    "num_decoder_layers": 2,
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "image_size": 32,
    "patch_size": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_OWN_SETTINGS = {
    "resnet": _STAGES,
    "regnet": _STAGES | {"groups_width": 4},
    "convnext": _STAGES | {"num_stages": 2},
    "swin": {
        "embed_dim": 8,
        "depths": [1, 2],
        "num_heads": [2, 2],
        "window_size": 2,
        "patch_size": 4,
    },
    "t5": {"decoder_start_token_id": 1},
    "mobilenet_v2": {"depth_multiplier": 0.35},
    "whisper": {"num_mel_bins": 8, "max_source_positions": 10},
    "wav2vec2": {
        "conv_dim": [8, 8],
        "conv_stride": [4, 2],
        "conv_kernel": [8, 3],
        "num_conv_pos_embeddings": 8,
        "num_conv_pos_embedding_groups": 2,
        "mask_time_length": 2,
    },
}
_FAMILIES = {
    "CausalLM": "gpt2 llama mistral mixtral qwen2 qwen3 qwen3_moe gemma gemma2 phi phi3 opt bloom "
    "gpt_neox gptj falcon olmo2 starcoder2 stablelm mamba",
    "MaskedLM": "bert roberta distilbert albert electra deberta-v2 mpnet modernbert",
    "Seq2SeqLM": "t5 bart pegasus",
    "ImageClassification": "vit resnet regnet convnext swin mobilenet_v2",
    "SpeechSeq2Seq": "whisper",
    "CTC": "wav2vec2",
}
ARCHITECTURES = {name: task for task, names in _FAMILIES.items() for name in names.split()}


def tiny_model(name):
    """A model of this architecture with random weights, and a batch for it."""
    task, default = ARCHITECTURES[name], transformers.AutoConfig.for_model(name)
    derived = {key for key in _SMALL if isinstance(getattr(type(default), key, None), property)}
    settings = {key: _SMALL[key] for key in _SMALL.keys() - derived if hasattr(default, key)}
    if name == "swin":
        settings = {"image_size": 32}
    config = transformers.AutoConfig.for_model(name, **settings | _OWN_SETTINGS.get(name, {}))
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config).train()
    ids = torch.randint(3, 60, (2, 10))
    mask = (torch.arange(10) < torch.tensor([[10], [7]])).long()
    batch = {
        "ImageClassification": {"pixel_values": torch.randn(2, 3, 32, 32), "labels": ids[:, 0] % 2},
        "SpeechSeq2Seq": {"input_features": torch.randn(2, 8, 20), "labels": ids},
        "CTC": {"input_values": torch.randn(2, 400), "labels": ids[:, :4]},
    }
    return model, batch.get(task, {"input_ids": ids, "attention_mask": mask, "labels": ids})


def same_bits(replayed, real):
    """Whether a value from a run of stepper's is this tensor of torch's, NaNs included."""
    real = real.detach()
    if replayed.is_nested or real.layout is not torch.strided:
        replayed, real = (
            t.to_padded_tensor(0) if t.is_nested else t.to_dense() for t in (replayed, real)
        )
    if (replayed.dtype, replayed.shape) != (real.dtype, real.shape):
        return False
    first, second = (
        t.resolve_conj().resolve_neg().flatten().clone(memory_format=torch.contiguous_format)
        for t in (replayed, real)
    )
    return not first.numel() or torch.equal(first.view(torch.uint8), second.view(torch.uint8))


def training_faults(name):
    """What goes wrong with two recorded steps of an architecture, held against plain ones."""
    transformers.set_seed(0)
    model, batch = tiny_model(name)
    twin = copy.deepcopy(model)

    def stepping(net):
        optimizer = torch.optim.AdamW(net.parameters(), 1e-3)

        def step():
            optimizer.zero_grad()
            loss = net(**batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            return loss

        return step

    watched, plain = stepping(model), stepping(twin)
    for seed in (1, 2):
        transformers.set_seed(seed)
        call = st.record(watched)
        transformers.set_seed(seed)
        loss = plain()
        with st.NodeStepper(call) as stepper:
            stepper.cont()
            root, graph = stepper.run.root, call.graph
            if not same_bits(root.value(graph.outputs[0]), loss):
                yield "the loss"
            for (path, ours), theirs in zip(
                model.named_parameters(), twin.parameters(), strict=True
            ):
                if not same_bits(ours.detach(), theirs):
                    yield f"the program's {path}"
                if theirs.grad is not None and not (
                    same_bits(root.state(graph.nodes[path].reads[0]), theirs)
                    and same_bits(root.value(graph.tensors[f"{path}.grad"]), theirs.grad)
                ):
                    yield f"the replay's {path}"
        if not (report := st.check(call)).ok:
            yield str(report)


def operator_calls(samples_each, share=1.0):
    """A seeded sample of torch's operator database: plain, in place, with `out=`, and backward."""
    from torch.testing._internal.common_methods_invocations import op_db

    draw = random.Random(0)
    for info in op_db:
        dtype = next(
            (d for d in (torch.float32, torch.complex64, torch.int64) if d in info.dtypes), None
        )
        # What `empty` and its like give is not defined, and `lstsq` gives other bits each time.
        if (
            dtype is None
            or draw.random() > share
            or "empty" in info.name
            or info.name.startswith(("resize", "linalg.lstsq"))
        ):
            continue
        differentiates = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
        torch.manual_seed(0)
        samples = list(info.sample_inputs("cpu", dtype))
        for sample in draw.sample(samples, min(samples_each, len(samples))):
            yield info.full_name, _calling(info.op, sample)
            if info.inplace_variant and not sample.broadcasts_input:
                yield f"{info.full_name} in place", _calling(info.inplace_variant, sample)
            if info.supports_out:
                yield f"{info.full_name} out=", _calling(info.op, sample, out=True)
            if differentiates:
                yield f"{info.full_name} backward", _calling(info.op, sample, backward=True)


def _calling(op, sample, out=False, backward=False):
    """A function that makes the call on fresh copies, and returns all the tensors involved."""

    def call():
        args, kwargs = pytree.tree_map_only(
            torch.Tensor, _fresh, ((sample.input, *sample.args), sample.kwargs)
        )
        if backward:
            for tensor in _tensors(args[0]):
                tensor.requires_grad_(tensor.is_floating_point() or tensor.is_complex())
        result = op(*args, **kwargs)
        if out:
            blank = pytree.tree_map_only(torch.Tensor, lambda t: t.new_empty(0), result)
            result = op(*args, **kwargs, out=blank)
        if backward:
            ends = [t for t in _tensors(result) if t.requires_grad]
            result = torch.autograd.grad(ends, _tensors(args[0]), [*map(torch.ones_like, ends)])
        return _tensors((result, args))

    return call


def _fresh(tensor):
    if tensor.layout is not torch.strided or 0 in tensor.stride():
        return tensor.detach().clone()
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(
        tensor.detach()
    )


def _tensors(nest):
    return [leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def replay_outcome(call):
    """ "same", "named" or "wrong", or None for a call that torch itself refuses."""
    real = []
    with warnings.catch_warnings(action="ignore"):
        try:
            if not call():
                return None
        except Exception:
            return None
        session = st.record(lambda: real.extend(call()) or real)
        run = session.start()
        try:
            run.advance()
        except st.errors.UnimplementedError:
            return "named"
    replayed = map(run.root.value, session.graph.outputs)
    return "same" if all(same_bits(*pair) for pair in zip(replayed, real, strict=True)) else "wrong"


def rows():
    faulty = [name for name in ARCHITECTURES if any(training_faults(name))]
    count = len(ARCHITECTURES)
    measure = "Architectures whose training steps replay bit for bit, and are clean"
    yield Row(
        measure,
        str(count - len(faulty)),
        f"{count} tried",
        " ".join(faulty) or "all",
        "all, ≥ 30",
        not faulty,
    )
    named = [(name, replay_outcome(call)) for name, call in operator_calls(samples_each=4)]
    outcomes = Counter(outcome for _, outcome in named)
    against = f"{outcomes['same']:,} bit for bit, {outcomes['named']} named as not replayable"
    yield Row(
        "Calls from torch's operator database that replay wrongly in silence",
        str(outcomes["wrong"]),
        against,
        ", ".join(dict.fromkeys(name for name, outcome in named if outcome == "wrong")),
        "0",
        not outcomes["wrong"],
    )
