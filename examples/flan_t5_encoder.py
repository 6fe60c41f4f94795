"""Writes the encoder of google/flan-t5-small as encoder.onnx, and real inputs to prompts/."""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer, T5EncoderModel

NAME = "google/flan-t5-small"
PROMPTS = [
    ["Translate to German: The house is wonderful.", "Who wrote Hamlet?"],
    ["Answer step by step: a train goes 120 km in 1.5 hours. How fast is it?", "Say hello."],
    ["Summarize: The council met on Tuesday, and voted to repair the old bridge by next spring."],
    ["Is this review positive? 'Dull, slow and an hour too long.'", "2 + 2 =", "Name a colour."],
]


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = T5EncoderModel.from_pretrained(NAME, attn_implementation="eager").encoder

    def forward(self, input_ids, attention_mask):
        return self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def write(folder):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    (folder / "prompts").mkdir(exist_ok=True)
    for number, texts in enumerate(PROMPTS):
        inputs = dict(tokenizer(texts, padding=True, return_tensors="np"))
        np.savez(folder / f"prompts/{number}.npz", **inputs)
    names = ["input_ids", "attention_mask"]
    torch.onnx.export(
        Encoder().eval(),
        tuple(torch.from_numpy(inputs[name]) for name in names),
        folder / "encoder.onnx",
        input_names=names,
        output_names=["hidden"],
        dynamic_axes={name: {0: "batch", 1: "length"} for name in [*names, "hidden"]},
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    write(Path())
