"""MiniLM, beside onnxruntime, Polygraphy and ONNX's reference evaluator."""

import time

from benchmarks.measuring import (
    in_own_process,
    medians,
    megabytes,
    minilm_path,
    ratio,
    resident,
    timed,
    timing,
    tokens,
)

LAST_LAYER_INPUT = "/encoder/layer.4/output/LayerNorm/Add_1_output_0"


def whole_run(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    sess, feeds = onnxruntime.InferenceSession(path, options), tokens(8, 256)
    return lambda: sess.run(None, feeds)


def checking(path):
    import stepper as st

    sess, feeds = st.load(path), tokens(8, 256)
    return lambda: st.testing.assert_finite(sess, None, feeds)


def peak(name, path):
    work = globals()[name](path)
    work()
    work()
    return resident()


def after_a_pause(contender):
    """onnxruntime's threads spin for a while after a run, which would slow whatever is next."""
    return lambda: time.sleep(0.3) or contender()


def every_tensor(path):
    import onnx
    from onnx.reference import ReferenceEvaluator
    from polygraphy import constants
    from polygraphy.backend.onnx import BytesFromOnnx, ModifyOutputs, OnnxFromPath
    from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
    from polygraphy.logger import G_LOGGER

    import stepper as st

    G_LOGGER.module_severity, feeds = G_LOGGER.ERROR, tokens(1, 128)

    def by_polygraphy():
        marked = ModifyOutputs(OnnxFromPath(path), outputs=constants.MARK_ALL)
        with OnnxrtRunner(SessionFromOnnx(BytesFromOnnx(marked))) as runner:
            runner.infer(feeds)

    contenders = (
        lambda: st.NodeStepper(st.load(path), feed_dict=feeds).cont(),
        by_polygraphy,
        lambda: ReferenceEvaluator(onnx.load(path)).run(None, feeds, intermediate=True),
    )
    return medians(*(after_a_pause(timing(work)) for work in contenders), rounds=7)


def injecting(path):
    import stepper as st

    stepper = st.NodeStepper(st.load(path), feed_dict=tokens(8, 256))
    value = stepper.cont(LAST_LAYER_INPUT)

    def from_the_start():
        stepper.drop_overrides()
        stepper.restart()
        return timed(stepper.cont)

    def from_the_last_layer():
        stepper.override_tensor(LAST_LAYER_INPUT, value * 2)
        stepper.cont()

    return medians(from_the_start, timing(from_the_last_layer), rounds=7)


def rows():
    path, whole = minilm_path(), "onnxruntime, whole and unoptimised"
    ours, theirs = medians(*(after_a_pause(timing(make(path))) for make in (checking, whole_run)))
    yield ratio("`check`, MiniLM, 8×256, warm", ours, whole, theirs, 1.3)
    ours, theirs = (in_own_process(peak, name, path) for name in ("checking", "whole_run"))
    yield ratio("Peak memory of that `check`", ours, whole, theirs, 1.5, megabytes)
    ours, polygraphy, reference = every_tensor(path)
    measure = "From path to every tensor, MiniLM, 1×128"
    yield ratio(measure, ours, "Polygraphy, all outputs marked", polygraphy, 0.2)
    yield ratio(measure, ours, "`ReferenceEvaluator`", reference, 0.6)
    theirs, ours = injecting(path)
    yield ratio(
        "Inject into the last layer and continue, 8×256", ours, "from the start", theirs, 0.25
    )
