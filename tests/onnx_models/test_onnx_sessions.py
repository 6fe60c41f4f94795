"""What is stepped is what a program's onnxruntime session has, however the program runs it."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import stepper as st
from tests.onnx_support import model, onnx, onnxruntime
from tests.support import ROOT, python, stepper

SIZE = 300_000
TEXT = "g (float[1] x) => (float[1] y) { m = Mul (x, w)  t = ReduceMin (m)  y = Sqrt (t) }"
PRELUDE = f"""
import os, queue, shutil
import numpy as np, onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as C
value = ort.OrtValue.ortvalue_from_numpy
options, four, negative = ort.SessionOptions(), np.float32([4]), np.full({SIZE}, -1, np.float32)
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    ones = np.ones(SIZE, np.float32)
    onnx.save(model(TEXT, w=ones), "m.onnx")
    onnx.save(model(TEXT, w=-ones), "negative.onnx")
    onnx.save(model(TEXT, w=ones), "outside.onnx", save_as_external_data=True, location="w.bin")
    adaptable = model(TEXT, w=ones)
    adaptable.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, ["N"]))
    onnx.save(adaptable, "adaptable.onnx")


def program(text):
    Path("program.py").write_text(PRELUDE + text.replace("; ", "\n"))
    return "program.py"


def verdict(text):
    done = stepper("check", program(text), "--json")
    return done.status, json.loads(done.out).get("node")


NEGATIVE_WEIGHTS = {
    "added": "w = value(negative); options.add_initializer('w', w); "
    "s = ort.InferenceSession('m.onnx', options)",
    "added and changed": "w = value(-negative); options.add_initializer('w', w); "
    "s = ort.InferenceSession('m.onnx', options); w.update_inplace(negative)",
    "external": "w = value(negative); options.add_external_initializers(['w'], [w]); "
    "os.remove('w.bin'); s = ort.InferenceSession('outside.onnx', options); negative[:] = 1",
    "file in memory": "data = negative.tobytes(); "
    "options.add_external_initializers_from_files_in_memory(['w.bin'], [data], [len(data)]); "
    "s = ort.InferenceSession(open('outside.onnx', 'rb').read(), options)",
    "folder of weights": "negative.tofile('w.bin'); options.add_session_config_entry("
    "'session.model_external_initializers_file_folder_path', '.'); "
    "s = ort.InferenceSession(open('outside.onnx', 'rb').read(), options)",
    "removed": "s = ort.InferenceSession('negative.onnx'); os.remove('negative.onnx')",
    "written over": "s = ort.InferenceSession('negative.onnx'); "
    "shutil.copy('m.onnx', 'negative.onnx')",
    "weights removed": "negative.tofile('w.bin'); s = ort.InferenceSession('outside.onnx'); "
    "os.remove('w.bin')",
    "other folder": "s = ort.InferenceSession('negative.onnx'); os.chdir('..')",
    "made again": "s = ort.InferenceSession('m.onnx'); s.run(None, {'x': four}); "
    "shutil.copy('negative.onnx', 'm.onnx'); s.set_providers(['CPUExecutionProvider'])",
}


@pytest.mark.parametrize("how", NEGATIVE_WEIGHTS)
def test_the_sessions_own_weights_are_stepped(how):
    for method in re.findall(r"options\.(\w+)", NEGATIVE_WEIGHTS[how]):
        if not hasattr(onnxruntime.SessionOptions, method):
            pytest.skip(f"this onnxruntime has no {method}")
    assert verdict(f"{NEGATIVE_WEIGHTS[how]}; s.run(None, {{'x': four}})") == (1, "y_node")


def test_options_added_after_a_session_are_not_its_own():
    text = "s = ort.InferenceSession('m.onnx', options); w = value(negative); "
    assert verdict(text + "options.add_initializer('w', w); s.run(None, {'x': four})") == (0, None)


def test_mapped_weights_that_are_written_over_are_not_called_clean():
    text = "s = ort.InferenceSession('outside.onnx'); os.utime('w.bin', (0, 0)); "
    done = stepper("check", program(text + "s.run(None, {'x': four})"))
    assert done.status == 2
    assert "w.bin was written to while its model was open" in done.out + done.err


def test_an_active_adapter_is_stepped():
    text = (
        "file, w = ort.AdapterFormat(), value(negative); file.set_parameters({'w': w}); "
        "file.export_adapter('a.onnx_adapter'); adapter = ort.LoraAdapter(); "
        "adapter.Load('a.onnx_adapter'); how = ort.RunOptions(); how.add_active_adapter(adapter); "
        "s = ort.InferenceSession('adaptable.onnx'); s.run(None, {'x': four}); "
    )
    assert verdict(text) == (0, None)
    assert verdict(text + "s.run(None, {'x': four}, how)") == (1, "y_node")


BINDING = "b = s.io_binding(); {}; s.run_with_iobinding(b); y = b.copy_outputs_to_cpu()[0]"
WAYS_IN = {
    "keywords": "[y] = s.run(input_feed={'x': x}, output_names=['y'])",
    "values": "y = s.run_with_ort_values(None, {'x': value(x)})[0].numpy()",
    "array bound": BINDING.format("b.bind_cpu_input('x', x); b.bind_output('y')"),
    "bound again": BINDING.format(
        "b.bind_cpu_input('x', four); b.bind_output('y'); b.clear_binding_inputs(); "
        "b.clear_binding_outputs(); b.bind_cpu_input('x', x); b.bind_output('y'); "
        "b.bind_ortvalue_output('y', value(four.copy()))"
    ),
    "value bound": BINDING.format(
        "v = value(four.copy()); b.bind_ortvalue_input('x', v); v.update_inplace(x); "
        "b.bind_output('y')"
    ),
    "in place": "b = s.io_binding(); place = 'cpu', 0, np.float32, [1], x.ctypes.data; "
    "b.bind_input('x', *place); b.bind_output('y', *place); s.run_with_iobinding(b); y = x",
    "vector": "v, feeds, out = value(x), C.OrtValueVector(), C.OrtValueVector(); "
    "feeds.push_back(v._get_c_value()); cpu = ort.OrtDevice.make('cpu', 0)._get_c_device(); "
    "s.run_with_ortvaluevector(ort.RunOptions(), ['x'], feeds, ['y'], out, [cpu]); "
    "y = out[0].numpy()",
    "async": "q = queue.Queue(); "
    "s.run_async(None, {'x': x}, lambda results, to, error: to.put(results), q); [y] = q.get()",
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_every_way_in_is_checked_stepped_and_injected(way):
    def text(x):
        start = "options.intra_op_num_threads = 2; s = ort.InferenceSession('m.onnx', options)"
        return f"{start}; x = np.float32([{x}]); {WAYS_IN[way]}; print('got', y)"

    assert verdict(text(-4)) == (1, "y_node")
    done = stepper("check", program(text(4)))
    assert (done.status, "got [2.]" in done.out) == (0, True)
    assert "got [3.]" in stepper("program.py", typed="inject t [9]\nrun --keep\nrun").out


def test_values_that_numpy_has_no_type_for():
    text = "g (bfloat16[1] x) => (bfloat16[1] y) { t = Cast <to = 1> (x)  r = Sqrt (t)  %s }"
    onnx.save(model(text % "y = Cast <to = 16> (r)"), "half.onnx")
    minus_two = "ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.uint16([0xC000]), 16)"
    call = f"ort.InferenceSession('half.onnx').run_with_ort_values(None, {{'x': {minus_two}}})"
    assert verdict(call) == (1, "r_node")


def test_a_call_that_would_crash_is_a_finding():
    onnx.save(model("g (int32[1] a, int32[1] b) => (int32[1] y) { y = Div (a, b) }"), "div.onnx")
    feeds = "{'a': np.int32([-2**31]), 'b': np.int32([-1])}"
    script = Path(program(f"ort.InferenceSession('div.onnx').run(None, {feeds})")).absolute()
    done = python("-m", "stepper", "check", script, "--json", cwd=Path.cwd())
    assert (done.returncode, json.loads(done.stdout)["node"]) == (1, "y_node")


def test_a_wrapped_session_takes_keywords_and_outlives_its_file(typing):
    typing("run", "run")
    sess = st.LocalCLIDebugWrapperSession(onnxruntime.InferenceSession("m.onnx"))
    Path("m.onnx").rename("moved.onnx")
    assert sess.run(None, input_feed={"x": np.float32([4])}) == [2]
    sess.close()
    typing("run", "run")
    sess = st.LocalCLIDebugWrapperSession(onnxruntime.InferenceSession("moved.onnx"))
    assert sess.run(output_names=["y"], input_feed={"x": np.float32([9])}, run_options=None) == [3]


@pytest.mark.parametrize("external", [False, True])
def test_weights_that_stepper_did_not_see_added_are_refused(external):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "optimized.onnx"
    assert st.check(onnxruntime.InferenceSession("outside.onnx", options), None, {"x": [4]}).ok
    w = onnxruntime.OrtValue.ortvalue_from_numpy(np.full(SIZE, -1, np.float32))
    options.add_external_initializers(["w"], [w]) if external else options.add_initializer("w", w)
    sess = onnxruntime.InferenceSession("outside.onnx", options)
    written = Path("optimized.onnx").read_bytes()
    with pytest.raises(ValueError, match="by its options, which onnxruntime does not show"):
        st.check(sess, None, {"x": [4]})
    assert Path("optimized.onnx").read_bytes() == written


def test_providers_are_the_sessions_or_those_named():
    def computed_by(sess):
        sess.run(None, {"x": [4]})
        return sess.graph.nodes["y_node"].computed_by

    other = next(p for p in onnxruntime.get_available_providers() if not p.startswith("CPU"))
    short = other.removesuffix("ExecutionProvider")
    assert computed_by(st.load("m.onnx")) == "onnxruntime"
    assert short in computed_by(st.load(onnxruntime.InferenceSession("m.onnx", providers=[other])))
    assert short in computed_by(st.load("m.onnx", providers=[short.lower()]))
    assert short in stepper("m.onnx", "--provider", short, typed="cont\nni y").out


def test_custom_ops():
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    text = "g (float[1] x) => (float[1] y) { n, p = ai.onnx.contrib.NegPos (x)  y = Sqrt (n) }"
    proto = model(text)
    proto.opset_import.add(domain="ai.onnx.contrib", version=1)
    onnx.save(proto, "custom.onnx")
    assert "--custom-ops" in stepper("custom.onnx", typed="cont").out
    done = stepper("check", "custom.onnx", "--feed", "x=[-4]", "--custom-ops", library, "--json")
    assert json.loads(done.out)["node"] == "y_node"
    assert st.diff(st.load("custom.onnx", custom_ops=[library]), None, {"x": [4]}).ok
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(library)
    sess = onnxruntime.InferenceSession("custom.onnx", options)
    assert st.check(sess, None, {"x": [-4]}).node == "y_node"
    assert verdict(
        f"options.register_custom_ops_library({library!r}); "
        "ort.InferenceSession('custom.onnx', options).run(None, {'x': -four})"
    ) == (1, "y_node")


def test_a_custom_op_in_python_runs_in_the_whole_model_too():
    extensions = pytest.importorskip("onnxruntime_extensions")
    extensions.onnx_op(op_type="Doubled")(lambda x: 2 * x)
    proto = model("g (float[1] x) => (float[1] y) { y = ai.onnx.contrib.Doubled (x) }")
    proto.opset_import.add(domain="ai.onnx.contrib", version=1)
    sess = st.load(proto, custom_ops=extensions.get_library_path())
    assert st.diff(sess, None, {"x": [4]}).ok


def test_the_programs_shared_arena_stays():
    """Its arena is too small for a big output, and has to stay so after stepper has run."""
    big = "g (float[1] x) => (float[N] y) { y = Expand (x, size) }"
    onnx.save(model(big, size=np.int64([1 << 22])), "big.onnx")
    text = (
        "import stepper as st; "
        "cpu = ort.OrtMemoryInfo('Cpu', ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, "
        "ort.OrtMemType.DEFAULT); "
        "ort.create_and_register_allocator(cpu, ort.OrtArenaCfg({'max_mem': 1 << 21})); "
        "print(st.check('big.onnx', None, {'x': four}).ok); "
        "options.add_session_config_entry('session.use_env_allocators', '1'); "
        "ort.InferenceSession('big.onnx', options).run(None, {'x': four})"
    )
    done = python(Path(program(text)).absolute(), cwd=Path.cwd())
    assert (done.stdout, "Available memory" in done.stderr) == ("True\n", True)
