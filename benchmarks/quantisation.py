"""`diff` on quantised copies of MiniLM, held against onnxruntime's own runs and tools."""

import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import qdq_loss_debug

import stepper as st
from benchmarks.converters import Samples, four_bit_quantiser
from benchmarks.measuring import Row, minilm_path, seconds


def native_snr(original, copy, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    sessions = (onnxruntime.InferenceSession(path, options) for path in (original, copy))
    expected, actual = (session.run(None, feeds)[0] for session in sessions)
    return qdq_loss_debug.compute_signal_to_quantization_noice_ratio(expected, actual)


def errors_by_qdq_loss_debug(original, copy, feeds):
    """Each tensor's `xmodel_err` and `qdq_err`."""

    def activations(path):
        with tempfile.TemporaryDirectory() as folder:
            saving = Path(folder, "saving.onnx")
            qdq_loss_debug.modify_model_output_intermediate_tensors(path, saving)
            return qdq_loss_debug.collect_activations(str(saving), Samples(feeds))

    matching = qdq_loss_debug.create_activation_matching(activations(copy), activations(original))
    with np.errstate(over="ignore"):
        return qdq_loss_debug.compute_activation_error(
            {k: v for k, v in matching.items() if "float" in v}
        )


def quantise(form, original, path, feeds, exclude=()):
    if form == "dynamic":
        quantization.quantize_dynamic(original, path, reduce_range=True, nodes_to_exclude=exclude)
    elif form == "4-bit":
        quantiser = four_bit_quantiser(original, block_size=32, nodes_to_exclude=exclude)
        quantiser.process()
        onnx.save(quantiser.model.model, path)
    else:
        quantization.quantize_static(
            original,
            path,
            Samples(feeds),
            quantization.QuantFormat[form],
            activation_type=quantization.QuantType.QUInt8,
            reduce_range=True,
            nodes_to_exclude=list(exclude),
        )
    return path


def within(measure, ours, peer, theirs, most):
    gap = abs(ours - theirs)
    figures = f"{ours:.2f} dB", f"{peer}: {theirs:.2f} dB", f"{gap:.2f} dB apart"
    return Row(measure, *figures, f"≤ {most} dB", gap <= most)


def against_qdq_loss_debug(report, original, copy, feeds):
    errors = errors_by_qdq_loss_debug(original, copy, feeds)
    results = {node.name: node.output[0] for node in onnx.load(original).graph.node}
    # That tool counts the attention mask, at -3.4e38, as signal.
    rows = [r for r in report.ranking if not r["reference"].endswith(("self/Add", "/Mul"))]
    rows = [row for row in rows if results[row["reference"]] in errors]
    pairs = [(row["total_db"], errors[results[row["reference"]]]["xmodel_err"]) for row in rows]
    ours, theirs = max(pairs, key=lambda pair: abs(pair[0] - pair[1]))
    measure = f"`total_db` in QDQ, the furthest off of {len(pairs)} layers"
    return within(measure, ours, "`qdq_loss_debug`", theirs, 0.1)


def rows():
    from huggingface_hub import hf_hub_download

    from examples.quantised_encoder import REPOSITORY, sentence_feeds

    logging.disable(logging.WARNING)
    original, feeds = minilm_path(), sentence_feeds()
    published = hf_hub_download(REPOSITORY, "onnx/model_quantized.onnx")
    started = time.process_time()
    report = st.diff(original, published, feeds)
    measure = f"The published int8 MiniLM, in {seconds(time.process_time() - started)} of CPU"
    yield within(measure, report.snr_db, "onnxruntime", native_snr(original, published, feeds), 0.1)
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "quantised.onnx"))
        for form in ("dynamic", "4-bit", "QDQ", "QOperator"):
            report = st.diff(original, quantise(form, original, path, feeds), feeds)
            assert report.keep and not report.faults, report
            if form == "QDQ":
                yield against_qdq_loss_debug(report, original, path, feeds)
            again = native_snr(original, quantise(form, original, path, feeds, report.keep), feeds)
            measure = f"{form} at {report.snr_db:.1f} dB, with {len(report.keep)} nodes in float"
            yield within(measure, report.kept_snr_db, "quantised again", again, 0.5)
