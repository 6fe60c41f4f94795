"""`stepper check` and the prompt on scripts that call a `tf.function`."""

import pytest

from tests.support import stepper

tf = pytest.importorskip("tensorflow")

# The batch of call 3 holds a 0.
LOOP = """
tf.random.set_seed(1)
w, rng = tf.Variable([1.0, 2.0], name="w"), tf.random.Generator.from_seed(2)
batches = iter(tf.data.Dataset.from_tensor_slices([[1., 2.], [3., 4.], [{third}, 5.], [6., 7.]]))
def note(x):
    print("took", x.numpy())
    return x
@tf.function(autograph=False)
def train(batches):
    x = tf.py_function(note, [next(batches)], tf.float32)
    with tf.GradientTape() as tape:
        noise = tf.random.uniform([2], 1, 2) * rng.uniform([2], 1, 2)
        loss = tf.reduce_sum(noise * tf.sqrt(w * x), name="loss")  # FAULT
    w.assign_sub(0.01 * tape.gradient(loss, w))
    return loss
try:
    while True:
        print(train(batches).numpy().tobytes().hex(), w.numpy().tobytes().hex())
except tf.errors.OutOfRangeError:
    print("done")
"""
HEALTHY, FAULTY = LOOP.format(third=8.0), LOOP.format(third=0.0)


def calling(body, *values, options="", dtype="float32"):
    """A program that calls a function of `x` on each of some values."""
    return (
        f"@tf.function(autograph=False, {options})\ndef f(x):\n    return {body}  # FAULT\n"
        f"for x in {list(values)}:\n    print(f(tf.constant(x, '{dtype}')))"
    )


def programs_lines(output, plain):
    return [line for line in output.splitlines() if line in plain.splitlines()]


class TestHealthy:
    def test_nothing_changes_and_nothing_is_stepped(self, script, replays):
        program = script(HEALTHY)
        assert program.check()["summary"] == "Clean: no NaN or Inf matters in 4 calls."
        assert (program.printed, replays) == (program.plain(), [])

    def test_calls_that_are_skipped_draw_from_the_same_random_stream(self, script):
        program = script(HEALTHY)
        assert program.check("--from", 3)["ok"] and program.printed == program.plain()

    def test_a_replay_fires_no_effect_again(self, script, replays, capfd):
        text = HEALTHY.replace(
            "    return loss", "    tf.print('hello')\n    return loss + tf.tanh(1 / (0 * loss))"
        )
        program = script(text)
        assert program.check()["ok"] and len(replays) == 4
        assert capfd.readouterr().err.count("hello") == 4
        assert program.printed == program.plain()

    @pytest.mark.parametrize(
        "body",
        [
            "tf.where(x > 0, tf.math.log(x), 0.0)",
            "tf.tanh(tf.where(x > 0, x * tf.math.log(x), 0.0))",
            "tf.nn.softmax(x * 2 + tf.where(x > 0, 0.0, -np.inf))",
            "tf.nn.softmax(x * 2 + tf.cast(x <= 0, x.dtype) * tf.float32.min)",
            "tf.argmax(tf.where(x > 0, x * 2, -np.inf))",
            "tf.reduce_logsumexp(tf.where(x > 0, x * 2, -np.inf))",
            "tf.where(x > 0, x * 2, -np.inf)",
        ],
    )
    def test_a_mask_is_quiet_and_not_stepped(self, script, replays, body):
        assert script(calling(body, [-1, 0, 2])).check()["ok"] and not replays

    @pytest.mark.parametrize("factor", ["2", "tf.random.uniform([2], seed=1)"])
    def test_tests_that_change_a_result_are_made_apart(self, script, monkeypatch, factor):
        from stepper.importers.tensorflow.monitor import copies

        def spoiling(function, ref, test):
            function.reroute(ref, function.apply("Neg", ref))
            return function.constant(True)

        monkeypatch.setattr(copies, "passes", spoiling)
        program = script("tf.random.set_seed(0)\n" + calling(f"tf.tanh(x * {factor})", *range(5)))
        assert program.check()["ok"] and program.printed == program.plain()

    def test_setting_up_and_saving_get_no_number(self, script, tmp_path):
        program = script(f"""
            made = []
            @tf.function(autograph=False)
            def step(x):
                made.extend([] if made else [tf.Variable(tf.ones(2))])
                return made[0].assign_add(x)
            step(tf.ones(2))
            options = tf.train.CheckpointOptions()
            tf.function(lambda: tf.train.Checkpoint(v=made[0]).write("{tmp_path}/c"))()
            step(tf.ones(2))
        """)
        assert program.check()["summary"].endswith(" 2 calls.")


class TestFindings:
    def test_a_gradient_names_its_call_and_its_forward_line(self, script):
        program = script(FAULTY)
        report = program.check()
        assert (report["run"], report["op"], program.is_marked(report)) == (3, "SqrtGrad", True)
        assert program.printed.count("took") == 3

    def test_a_gradient_whose_name_says_nothing_of_its_forward_op(self, script):
        program = script("""
            @tf.function
            def slope(x):
                with tf.GradientTape() as tape:
                    tape.watch(x)
                    y = tf.asin(x)  # FAULT
                return tape.gradient(y, x)
            tf.function(lambda x: 2 * slope(x))(tf.constant(1.0))
        """)
        report = program.check()
        assert report["forward"] == "Asin" and program.is_marked(report)

    @pytest.mark.parametrize("options", ["", "jit_compile=True"])
    @pytest.mark.parametrize(
        "body",
        [
            "x / tf.sqrt(x * x)",
            "tf.cast(x * x > x * x / 2, tf.float32)",
            "tf.cast(x * x / x, tf.int64)",
            "tf.cond(x > 0, lambda: x / tf.sqrt(x * x), lambda: x)",
            "tf.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y / tf.sqrt(y * y)), (0, x))",
            "tf.while_loop(lambda i: x * x / 2 < x * x - i * x * x, lambda i: [i + 1], [0.0])",
            "tf.function(lambda y: x / y)(tf.sqrt(x * x))",
        ],
    )
    def test_an_overflow_that_leaves_finite_results(self, script, body, options):
        if options and body.startswith("tf.function") and tf.__version__.startswith("2.16."):
            pytest.skip("this XLA computes sqrt(x * x) as abs(x), so nothing overflows")
        program = script(calling(body, 2, 1e30, options=options))
        report = program.check()
        assert (report["kind"], report["run"], program.is_marked(report)) == ("inf", 2, True)

    def test_random_numbers_of_xlas_are_replayed(self, script):
        body = "tf.sqrt(x - tf.reduce_max(tf.function(lambda: tf.random.uniform([9]))()))"
        report = script(calling(body, 2, 0, options="jit_compile=True")).check()
        assert (report["op"], report["run"]) == ("Sqrt", 2)

    def test_an_op_that_fails_on_a_batch_from_an_iterator(self, script):
        program = script("""
            places = iter(tf.data.Dataset.from_tensor_slices([0, 1, 7, 0]))
            @tf.function
            def look():
                return tf.gather([1.0, 2.0], next(places))  # FAULT
            for _ in range(4):
                look()
        """)
        report = program.check()
        assert (report["kind"], report["run"], program.is_marked(report)) == ("error", 3, True)
        assert "7" in report["cause"]

    def test_an_error_that_the_program_catches_is_as_without_stepper(self, script):
        program = script("""
            @tf.function
            def look(place):
                return tf.gather([1.0, 2.0], place)
            try:
                look(tf.constant(7))
            except tf.errors.InvalidArgumentError as error:
                print(error.message)
            look(tf.constant(1))
        """)
        assert program.check()["summary"].endswith(" 2 calls.")
        assert "line 5, in look" in program.printed and "_stepper_" not in program.printed

    def test_the_steps_before_a_data_set_ends_within_a_call(self, script):
        text = """
            values, total = iter(tf.data.Dataset.from_tensor_slices([4., {}])), tf.Variable(0.)
            @tf.function
            def add_up():
                for _ in tf.range(5):
                    x = next(values)
                    total.assign_add(x / tf.sqrt(x * x))
            try:
                add_up()
            except tf.errors.OutOfRangeError:
                print(total.numpy())
        """
        program = script(text.format(9.0))
        assert program.check()["ok"] and program.printed == "2.0\n"
        assert script(text.format(1e30), "hidden.py").check()["kind"] == "cannot_tell"
        assert script(text.format(0.0), "spoiled.py").check()["kind"] == "nan"

    def test_a_finding_is_saved_with_its_batch(self, script, tmp_path):
        assert script(FAULTY).check("--save", tmp_path / "call")["run"] == 3
        assert "SqrtGrad" in stepper("check", tmp_path / "call").out


class TestCannotTell:
    def test_a_loop_over_a_data_set(self, script):
        report = script("""
            w = tf.Variable(1.0)
            @tf.function
            def epoch(data):
                for x in data:
                    w.assign_add(1 / (x * x))
            epoch(tf.data.Dataset.from_tensor_slices([1e30]))
        """).check()
        assert report["kind"] == "cannot_tell" and "iter(dataset)" in report["summary"]

    def test_an_eager_loop_is_told_at_its_first_step(self, script):
        program = script("""
            w = tf.Variable(1.0)
            for step in range(3):
                with tf.GradientTape() as tape:
                    loss = tf.function(lambda: w * w)()
                w.assign_sub(0.1 * tape.gradient(loss, w))
                print("step", step)
        """)
        assert program.check()["kind"] == "cannot_tell"
        told, *rest = program.printed.splitlines()
        assert "@tf.function" in told and rest == ["step 0", "step 1", "step 2"]

    @pytest.mark.parametrize(
        "read",
        ["print(y)", "print([y])", "y.numpy()", "float(y)", "f'{y:.2f}'", "print(w)", "w.numpy()"],
    )
    @pytest.mark.parametrize("start", [1.0, -1.0])
    def test_a_nan_that_eager_ops_made_is_not_clean(self, script, read, start):
        program = script(f"""
            w = tf.Variable({start}, name="w")
            y = tf.math.log(tf.function(lambda: 2 * w, autograph=False)())
            w.assign(y)
            {read}
        """)
        report = program.check()
        assert report["ok"] == (start > 0) and program.printed == program.plain()
        assert report["ok"] or f"is read at {program.path}:6: {read}" in report["summary"]

    @pytest.mark.parametrize(
        ("body", "is_clean"),
        [
            ("tf.numpy_function(np.argmax, [tf.math.log(x)], tf.int64)", False),
            ("tf.py_function(lambda y: y.numpy().max() > 0, [tf.math.log(x)], tf.bool)", False),
            (
                "tf.numpy_function(np.argmax, [tf.where(x > 0, tf.math.log(x), -np.inf)], tf.int64)"
                " + tf.cast(tf.tanh(1 / (0 * x)), tf.int64)",
                True,
            ),
        ],
    )
    def test_what_python_makes_of_a_nan_is_not_seen(self, script, body, is_clean):
        report = script(calling(body, [1.0, -1.0])).check()
        assert report["ok"] if is_clean else "to Python code" in report["summary"]

    @pytest.mark.parametrize("label", [0, 1])
    def test_the_loss_of_a_masked_class_is_no_mask(self, script, label):
        body = f"tf.nn.sparse_softmax_cross_entropy_with_logits([{label}], x + [[0, -np.inf]])"
        assert script(calling(body, [[1.0, 2.0]])).check()["ok"] == (label == 0)

    def test_a_variable_is_in_the_module_that_its_name_gives(self, script):
        report = script("""
            w = tf.Variable(np.nan, name="block/w")
            tf.function(lambda: 2 * w, autograph=False)()
        """).check()
        assert (report["node"], report["module"]) == ("block/w", "block")

    def test_the_maximum_of_nothing_has_its_cause(self, script):
        report = script(calling("tf.reduce_max(x[x > 0])", [1.0], [-1.0])).check()
        assert report["cause"] == "the maximum or minimum of an empty tensor"

    def test_a_bad_argument_is_not_placed_at_an_earlier_call(self, script):
        program = script("""
            f = tf.function(lambda x: 2 * x, autograph=False)  # FAULT
            f(tf.constant(1.0))
            f(tf.constant(np.nan))
        """)
        assert program.is_marked(program.check())

    def test_functions_that_run_eagerly_are_not_clean(self, script):
        report = script("""
            f = tf.function(lambda x: tf.argmax(tf.math.log(x)), autograph=False)
            f(tf.ones(2))
            tf.config.run_functions_eagerly(True)
            f(-tf.ones(2))
            tf.config.run_functions_eagerly(False)
        """).check()
        assert report["kind"] == "cannot_tell" and "run_functions_eagerly" in report["summary"]


class TestDraws:
    DRAW = "tf.random.categorical(tf.math.log(x), 4)"

    @pytest.mark.parametrize("row", [[0.5, -0.5, 1.0], [0.0, 0.0, 0.0]])
    def test_a_class_drawn_from_spoiled_logits_is_a_finding(self, script, row):
        program = script(calling(self.DRAW, [[0.5, 0.5, 0.0]], [row]))
        report = program.check()
        assert (report["run"], report["op"], program.is_marked(report)) == (2, "Log", True)

    def test_a_draw_that_is_left_out_is_harmless(self, script):
        assert script(calling(f"{self.DRAW}[0]", [[0.5, 0.5, 0.0], [0.5, -0.5, 1.0]])).check()["ok"]

    @pytest.mark.parametrize(
        "draw", ["tf.random.categorical({}, 1)", "tf.random.stateless_categorical({}, 1, [1, 2])"]
    )
    def test_a_wholly_masked_row_has_no_class(self, script, draw):
        draw, rows = draw.format("tf.where(x > 0, x, -np.inf)"), [[1.0, 0.0], [0.0, 0.0]]
        program = script(calling(draw, [[1.0, 0.0], [0.0, 1.0]], rows))
        report = program.check()
        assert (report["run"], report["op"].endswith("Multinomial")) == (2, True)
        assert "wholly masked" in report["cause"] and program.is_marked(report)
        assert script(calling(f"{draw}[0]", rows)).check()["ok"]


class TestHandingOver:
    PROGRAM = """
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
        queue, total = tf.queue.FIFOQueue(9, tf.float32), tf.Variable(0.0, trainable=False)
        @tf.function(autograph=False)
        def f(x):
            y = {value}  # FAULT
            {way}
        for x in [[1.0, 2.0], [1.0, -2.0]]:
            f(tf.constant(x))
    """
    WAYS = (
        "tf.print('loss', y)",
        "tf.py_function(lambda y: None, [y], [])",
        "table.insert(tf.constant([1, 2], tf.int64), y)",
        "queue.enqueue(y)",
        "tf.print(tf.strings.as_string(y))",
        "tf.while_loop(lambda i: i < 2, lambda i: [tf.print(y), i + 1][1:], [0])",
    )

    @pytest.mark.parametrize("way", WAYS)
    def test_a_nan_that_is_printed_or_stored_is_a_finding(self, script, way):
        program = script(self.PROGRAM.format(value="tf.math.log(x)", way=way))
        report = program.check()
        assert (report["run"], report["op"], program.is_marked(report)) == (2, "Log", True)
        assert report["handed_to"] and "changes" not in report

    @pytest.mark.parametrize("way", WAYS)
    def test_a_mask_and_what_it_leaves_out_are_not(self, script, way):
        masked = "tf.where(x > 0, tf.math.log(x), -np.inf)"
        assert script(self.PROGRAM.format(value=masked, way=way)).check()["ok"]

    @pytest.mark.parametrize(
        "way",
        [
            "tf.print(tf.argmax(y))",
            "queue.enqueue(tf.cast(y > 0, tf.float32))",
            "tf.print(tf.random.categorical([y], 1))",
        ],
    )
    def test_so_is_a_decision_by_a_nan(self, script, way):
        program = script(self.PROGRAM.format(value="tf.math.log(x)", way=way))
        report = program.check()
        assert (report["run"], report["op"], program.is_marked(report)) == (2, "Log", True)

    def test_a_printed_result_may_follow_a_harmless_overflow(self, script):
        gate = "x / (1 + tf.exp(-50 * x))"
        assert script(self.PROGRAM.format(value=gate, way="tf.print(y)")).check()["ok"]

    @pytest.mark.parametrize("way", ["total.assign_add(y)", "tf.print(y)"])
    def test_the_sum_of_a_mask_is_no_mask(self, script, way):
        summed = "tf.reduce_sum(tf.where(x > 0, x, np.inf))"
        report = script(self.PROGRAM.format(value=summed, way=way)).check()
        assert (report["run"], report["kind"]) == (2, "inf")


class TestPrompt:
    def test_stepping_changes_nothing(self, script):
        program = script(HEALTHY)
        plain = program.plain()
        done = program.prompt("cont loss", "run", "run -t 2", "run -f has_inf_or_nan")
        assert "Run #3: end" in done.out
        assert programs_lines(done.out, plain) == plain.splitlines()

    def test_an_injection_reaches_the_results_the_variables_and_python(self, script):
        program = script("""
            w, batches = tf.Variable(1.0, name="w"), iter(tf.data.Dataset.range(5))
            @tf.function
            def step():
                x = tf.cast(next(batches), tf.float32, name="x")
                return w.assign_add(tf.py_function(lambda x: x * 2, [x], tf.float32))
            for _ in range(3):
                print("gave", step().numpy(), w.numpy())
        """)
        out = program.prompt("run -n", "inject x 10", "run --keep", "run -t 9").out
        gave = [line for line in out.splitlines() if line.startswith("gave")]
        assert gave == ["gave 1.0 1.0", "gave 21.0 21.0", "gave 25.0 25.0"]

    def test_quit_undoes_the_call(self, script):
        program = script("""
            w = tf.Variable(1.0)
            try:
                tf.function(lambda: w.assign_add(1.0))()
            finally:
                print("left", w.numpy())
        """)
        assert "left 1.0" in program.prompt("cont", "quit").out

    @pytest.mark.parametrize("options", [(), ("check", "-i")])
    def test_a_failed_op_is_repaired_and_the_program_goes_on(self, script, options):
        program = script("""
            look = tf.function(lambda place: tf.gather([1.0, 2.0], place))
            print("gave", look(tf.constant(7)).numpy())
        """)
        commands = ["run"] * (not options) + ["inject place 1", "run --keep", "run"]
        assert "gave 2.0" in program.prompt(*commands, options=options).out


class TestTheProgramsOwnRun:
    LOG_OF_SOFTMAX = """
        total = tf.Variable(0.0)
        @tf.function(autograph=False)
        def f(logits):
            loss = -tf.reduce_mean(tf.math.log(tf.nn.softmax(logits))[:, 1])
            total.assign_add(loss)
            return loss + MORE, 1 / (1 + tf.exp(logits))  # FAULT
        for top in (0.0, 0.0, 0.0, 0.0, 200.0):
            print(f(tf.constant([[top, 0.0]]))[0].numpy())
    """

    def test_an_inf_that_tensorflow_rewrites_away_is_no_finding(self, script):
        program = script(self.LOG_OF_SOFTMAX.replace("MORE", "0"))
        assert program.check()["ok"]
        assert (program.printed, program.printed.split()[-1]) == (program.plain(), "200.0")

    def test_a_hidden_overflow_beside_it_is_found(self, script):
        more = "(big := logits[0, 0] * 1e30) / tf.sqrt(big * big + 1)"
        program = script(self.LOG_OF_SOFTMAX.replace("MORE", more))
        report = program.check()
        assert (report["run"], report["op"], program.is_marked(report)) == (5, "Mul", True)

    def test_a_nan_that_a_fused_relu_may_lose_is_found(self, script):
        body = "tf.nn.relu(tf.nn.bias_add(tf.math.log(x) @ tf.ones((2, 2)), tf.ones(2)))"
        assert script(calling(body, [[-1.0, 1.0]])).check()["op"] == "Log"

    @pytest.mark.parametrize(
        "read",
        [
            "import logging; logging.getLogger('any').error('loss %s', value)",
            "tf.print({'loss': value})",
            "np.mean([value])",
            "import io; np.savez(io.BytesIO(), weights=value)",
            "import io; np.save(io.BytesIO(), {1: value, 'a': 0})",
            "import pickle; pickle.dumps({'weights': value})",
        ],
    )
    @pytest.mark.parametrize("number", [1.0, 0.0, -1.0])
    def test_reading_what_an_eager_op_has_spoiled(self, script, read, number):
        report = script(f"value = tf.math.log(tf.function(tf.sin)({number}))\n{read}").check()
        assert report["ok"] if number > 0 else f"program.py:3: {read}" in report["summary"]

    def test_a_variable_may_be_read_while_it_is_an_infinite_bound(self, script):
        text = "best = tf.Variable(np.inf)\nprint(tf.function(tf.sin)(1.0).numpy() < best.numpy())"
        assert script(text).check()["ok"]


@pytest.mark.parametrize("step", [1, 3, 6])
@pytest.mark.parametrize("options", ["", "jit_compile=True"])
def test_finally_sees_the_state_from_before_the_faulty_step(script, step, options):
    program = script(f"""
        w, optimizer = tf.Variable([4.0, 4.0]), tf.keras.optimizers.SGD(1.0, momentum=0.5)
        @tf.function(autograph=False, {options})
        def train(x):
            optimizer.apply([tf.sqrt(x) * tf.ones(2)], [w])
        def state():
            return [each.numpy().tolist() for each in (w, *optimizer.variables)]
        try:
            for number in range(1, 8):
                before = state()
                train(tf.constant(-1.0 if number == {step} else 1.0))
        finally:
            now = state()
            print("kept", now[: len(before)] == before and now[len(before) :] in ([], [[0, 0]]))
    """)
    assert (program.check()["run"], program.printed) == (step, "kept True\n")


def test_a_failure_of_the_screened_copy_alone_is_not_the_programs(script, monkeypatch):
    def fails(function, ref, test):
        function.add("Assert", [function.constant(False), ref], T=[function.dtypes[ref]])
        return function.constant(True, function.waiting_for_last())

    monkeypatch.setattr("stepper.importers.tensorflow.monitor.copies.passes", fails)
    done = stepper("check", script(calling("1 / x", 2.0)).path)
    assert done.status == 2
    assert "stepper itself failed, with RuntimeError: the function runs" in done.out + done.err


@pytest.mark.parametrize("options", ["", "jit_compile=True"])
def test_the_history_of_a_step_inside_another_function(script, options):
    history = script(f"""
        w = tf.Variable([3.0, 4.0], name="w")
        @tf.function(autograph=False, {options})
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(x * w * w)
            w.assign_sub(0.25 * tape.gradient(loss, w))
            return loss
        outer = tf.function(lambda x: step(x) + tf.sqrt(x), autograph=False)
        for x in (1.0, 1.0, -1.0):
            outer(tf.constant(x))
    """).check()["history"]
    # The gradient is 2w, so each step halves w.
    assert history["weights"] == {"w": [5, 2.5, 1.25]}
    assert history["gradients"] == {"w": [10, 5, 2.5]}
    assert history["loss"] == {"": [25, 6.25, -1.562]}
