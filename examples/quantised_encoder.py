"""Fetches MiniLM and its published int8 copy into the current folder, and writes some inputs."""

import shutil

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "How much does rounding cost a sentence encoder?",
    "It rained all day, so we stayed in and read.",
    "Short one.",
]


def sentence_feeds():
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(SENTENCES)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(e, field) for e in encoded]) for name, field in fields.items()}


if __name__ == "__main__":
    for name in ("model.onnx", "model_quantized.onnx"):
        shutil.copyfile(hf_hub_download(REPOSITORY, f"onnx/{name}"), name)
    np.savez("sentences.npz", **sentence_feeds())
