"""Counts `diff`'s wrong verdicts on two recordings of tiny transformers with planted faults."""

import copy
import re
import warnings
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers

import stepper as st
from benchmarks.measuring import Row

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


class Family(NamedTuple):
    """An architecture, and the modules that each fault first touches, as patterns."""

    options: dict
    attention: str
    positions: str
    is_causal: bool = True


WIDE = {"intermediate_size": 48}
ROTARY = WIDE | {"num_key_value_heads": 2}
FAMILIES = {
    "gpt2": Family({}, r"h\.0\.attn", "wpe"),
    "llama": Family(ROTARY, r"layers\.0\.self_attn", r"layers\.0\.self_attn"),
    "bert": Family(WIDE, r"layer\.0\.attention\.self", "position_embeddings", False),
    "qwen3": Family(ROTARY | {"head_dim": 8}, r"layers\.0\.self_attn", r"layers\.0\.self_attn"),
    "gpt_neox": Family(WIDE, r"layers\.0\.attention", r"layers\.0\.attention"),
    "opt": Family({"ffn_dim": 48}, r"layers\.0\.self_attn", "embed_positions"),
    "distilbert": Family({"hidden_dim": 48}, r"layer\.0\.attention", "position_embeddings", False),
}


class Case(NamedTuple):
    """Two functions, and a pattern for the module or the cause. With none, they should agree."""

    name: str
    reference: Callable
    candidate: Callable
    place: str | None = None


def build(family, attention="sdpa", seed=0):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family].options)
    return transformers.AutoModel.from_config(config, attn_implementation=attention).eval()


def tokens(*shape, seed=0):
    return torch.randint(3, 50, shape, generator=torch.Generator().manual_seed(seed))


def with_and_without_a_cache(family, model, ids):
    """The last position, from one pass and from a step after the others."""

    def whole():
        return model(ids, use_cache=False).last_hidden_state[:, -1]

    def cached(position=None, cache=None):
        if cache is None:
            cache = model(ids[:, :-1], use_cache=True).past_key_values
        more = {} if position is None else {"position_ids": torch.full((len(ids), 1), position)}
        return model(ids[:, -1:], past_key_values=cache, **more).last_hidden_state[:, -1]

    with torch.no_grad():
        past = model(ids[:, :-1], use_cache=True).past_key_values
    caches = [copy.deepcopy(past) for _ in range(4)]
    place = FAMILIES[family].positions
    yield Case("a cache", whole, cached)
    yield Case("a cache that is given", whole, lambda: cached(cache=caches.pop()))
    yield Case("a cache, at position 0", whole, lambda: cached(0), place)
    yield Case(
        "a given cache, one too far", whole, lambda: cached(ids.shape[1], caches.pop()), place
    )


def alone_and_padded(family, model, ids, side):
    """The rows of `ids`, cut to three lengths, each alone and all in a padded batch."""
    size, lengths = ids.shape[1], range(ids.shape[1], 0, -3)[: len(ids)]
    rows = [slice(size - n, size) if side == "left" else slice(0, n) for n in lengths]
    mask = torch.zeros_like(ids)
    for row, used in enumerate(rows):
        mask[row, used] = 1
    right = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}

    def alone():
        return [model(ids[[i], used]).last_hidden_state[0] for i, used in enumerate(rows)]

    def batch(**changes):
        states = model(ids * mask, **right | changes).last_hidden_state
        return [states[i, used] for i, used in enumerate(rows)]

    _, attention, positions, is_causal = FAMILIES[family]
    is_seen = side == "left" or not is_causal
    stretched = right["position_ids"] * 2
    yield Case(f"{side} padding", alone, batch)
    yield Case(
        f"{side} padding that is not masked",
        alone,
        lambda: batch(attention_mask=torch.ones_like(mask)),
        attention if is_seen else None,
    )
    yield Case(
        f"{side} padding, other positions", alone, lambda: batch(position_ids=stretched), positions
    )
    place = positions if side == "left" else None if is_causal else attention
    bare = {"attention_mask": None, "position_ids": None}
    yield Case(f"{side} padding, only the ids", alone, lambda: batch(**bare), place)
    if side == "left":
        # Rotary positions are relative, so a shift does no harm.
        place = None if positions == attention else positions
        shifted = torch.arange(size).expand(len(ids), -1)
        yield Case("left padding, counted", alone, lambda: batch(position_ids=shifted), place)


def training_step(model, ids, seed=0, autocast=False, **settings):
    optimizer = torch.optim.AdamW(model.parameters(), **settings)
    target = torch.randn(*ids.shape, 32, generator=torch.Generator().manual_seed(0))

    def step():
        torch.manual_seed(seed)
        with torch.autocast("cpu", enabled=autocast):
            states = model(ids, use_cache=False).last_hidden_state
        loss = torch.nn.functional.mse_loss(states.float(), target)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def training_steps(family, ids, seed):
    def step(change=lambda model: None, attention="eager", **options):
        model = build(family, attention, seed)
        change(model)
        return training_step(model, ids, **options)

    def last(model, wanted):
        return [(name, m) for name, m in model.named_modules() if wanted(m)][-2]

    def is_norm(module):
        return "Norm" in type(module).__name__

    def other_epsilon(model):
        norm = last(model, is_norm)[1]
        norm.eps = norm.variance_epsilon = 1e-3

    def detaching(model):
        last(model, is_norm)[1].register_forward_hook(lambda module, args, out: out.detach())

    def with_dropout(model):
        model.get_input_embeddings().register_forward_hook(
            lambda module, args, out: torch.nn.functional.dropout(out, 0.1, model.training)
        )
        model.train()

    def checkpointing(model):
        with_dropout(model)
        model.gradient_checkpointing_enable()

    norm = re.escape(last(build(family), is_norm)[0]) + "$"
    yield Case("fused attention", step(), step(attention="sdpa"))
    yield Case("a foreach optimizer", step(), step(foreach=True))
    yield Case("checkpointing, with dropout", step(with_dropout), step(checkpointing))
    yield Case("autocast", step(), step(autocast=True))
    yield Case("another epsilon", step(), step(other_epsilon), norm)
    yield Case("another epsilon, fused", step(), step(other_epsilon, "sdpa"), norm)
    yield Case("a detach", step(), step(detaching), "detaches")
    yield Case("training mode", step(), step(with_dropout), "in training mode")
    yield Case("another seed", step(with_dropout), step(with_dropout, seed=1), "unseeded")
    yield Case("another rate", step(), step(attention="sdpa", lr=2e-3), "lr is")
    yield Case("another decay", step(), step(weight_decay=0.02), "weight_decay is")


def on_other_shapes(family, seed):
    for attention in ("eager", "sdpa"):
        model = build(family, attention, seed)
        for size in (1, 2) if FAMILIES[family].is_causal else ():
            yield from with_and_without_a_cache(family, model, tokens(size, 9, seed=seed))
        for side in ("left", "right"):
            yield from alone_and_padded(family, model, tokens(3, 11, seed=seed), side)


def outcome(case, report):
    """What is wrong with a verdict, or None."""
    if report.status == 2:
        return "cannot tell"
    if case.place is None:
        return None if report.ok else "false alarm"
    if report.ok:
        return "false agreement"
    is_placed = any(re.search(case.place, text or "") for text in (report.module, report.cause))
    return None if is_placed else "wrong place"


def verdicts(case):
    """The reports for a case, and for its sides swapped."""
    runs = st.record(case.reference), st.record(case.candidate)
    return [st.diff(*runs), st.diff(*runs[::-1])]


def rows(seed=0, families=FAMILIES):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    groups = {
        "other shapes": lambda family: on_other_shapes(family, seed),
        "training steps": lambda family: training_steps(family, tokens(2, 9, seed=seed), seed),
    }
    for title, cases in groups.items():
        counts = Counter()
        for family in families:
            for case in cases(family):
                for report in verdicts(case):
                    counts.update(["faults" if case.place else "healthy", outcome(case, report)])
        against = f"{counts['faults']} faulty and {counts['healthy']} healthy pairs"
        for wrong in ("false agreement", "false alarm", "wrong place", "cannot tell"):
            yield Row(
                f"Two runs, {title}: {wrong}",
                str(counts[wrong]),
                against,
                "",
                "0",
                not counts[wrong],
            )
