"""What is written for someone else holds the elements that the call read, and no others."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

import stepper as st
from tests.saving.looking import contents, marked, marks_in, positions
from tests.support import ROOT, stepper

pytestmark = pytest.mark.filterwarnings("ignore::stepper.errors.SavedCallWarning")

# Seeded chains of ops that move elements. numpy says which elements each chain ends with.


def chain(seed):
    """A table of marked numbers, some steps, and the batch that numpy makes by those."""
    rng = random.Random(seed)
    table = batch = marked(rng.randint(20, 40), rng.randint(4, 8))
    steps = []
    for kind in ["take", *rng.choices([*NUMPY], k=rng.randint(0, 3))][:: rng.choice([1, -1])]:
        rows = len(batch)
        start = rng.randrange((rows + 1) // 2)
        argument = {
            "take": rng.choices(range(rows), k=rng.randint(2, 5)),
            "slice": (start, rng.randint(start + 1, rows), rng.randint(1, 3)),
            "transpose": (1, 0),
            "reshape": batch.shape[::-1],
        }[kind]
        steps.append((kind, argument))
        batch = NUMPY[kind](batch, argument)
    return table, steps, batch


NUMPY = {
    "take": lambda x, rows: x[np.array(rows)],
    "slice": lambda x, bounds: x[slice(*bounds)],
    "transpose": lambda x, axes: x.T,
    "reshape": lambda x, shape: x.reshape(shape),
}


def apply(ops, steps, x):
    for kind, argument in steps:
        x = ops[kind](x, argument)
    return x


def with_library(library):
    return NUMPY | {
        "take": library.gather,
        "transpose": library.transpose,
        "reshape": library.reshape,
    }


# Each opens a call that gives minus the batch, and its square root, which is NaN.


def native(table, steps, is_input):
    with st.Graph().as_default():
        x = st.placeholder(st.float32, table.shape) if is_input else st.constant(table)
        y = -apply(with_library(st), steps, x)
        return st.Session(), [y, st.sqrt(y)], {x: table} if is_input else {}


def onnx(table, steps, is_input):
    from tests.onnx_support import model

    lines, weights = [], {"axes": [0]}
    for n, (kind, argument) in enumerate(steps):
        parts = [[bound] for bound in argument] if kind == "slice" else [argument]
        weights |= {f"{letter}{n}": part for letter, part in zip("abc", parts, strict=False)}
        op = {
            "take": f"Gather (x{n}, a{n})",
            "slice": f"Slice (x{n}, a{n}, b{n}, axes, c{n})",
            "transpose": f"Transpose (x{n})",
            "reshape": f"Reshape (x{n}, a{n})",
        }[kind]
        lines.append(f"x{n + 1} = {op}")
    nodes = f"{' '.join(lines)} y = Neg (x{len(steps)}) z = Sqrt (y)"
    text = f"g (float[N, M] x0) => (float[A, B] y, float[A, B] z) {{ {nodes} }}"
    return st.load(model(text, **weights)), None, {"x0": table}


def traced(ops, sqrt, table, steps, is_input):
    def function(x):
        y = -apply(ops, steps, x if is_input else table)
        return y, sqrt(y)

    return function, (table if is_input else table[:0],)


def recorded(table, steps, is_input):
    torch = pytest.importorskip("torch")
    return st.record(*traced(NUMPY, torch.sqrt, torch.tensor(table), steps, is_input)), None, {}


def exported(table, steps, is_input):
    torch = pytest.importorskip("torch")
    ops = NUMPY | {"take": lambda x, rows: x[torch.tensor(rows)]}
    function, args = traced(ops, torch.sqrt, torch.tensor(table), steps, is_input)
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()
    return st.load(torch.export.export(module, args)), None, {}


def jax(table, steps, is_input):
    jnp = pytest.importorskip("jax.numpy")
    function, args = traced(NUMPY, jnp.sqrt, jnp.asarray(table), steps, is_input)
    return st.load(pytest.importorskip("jax").jit(function), args), None, {}


def tensorflow(table, steps, is_input):
    tf = pytest.importorskip("tensorflow")
    function, args = traced(with_library(tf), tf.sqrt, tf.constant(table), steps, is_input)
    return st.load(tf.function(function, autograph=False), args), None, {}


@pytest.mark.parametrize("framework", [native, onnx, recorded, exported, jax, tensorflow])
@pytest.mark.parametrize("seed", range(10))
def test_exactly_the_elements_that_were_read_are_written(framework, seed):
    table, steps, batch = chain(seed)
    call = framework(table, steps, is_input=seed % 2)
    first = st.check(*call)
    st.debug(*call, commands=["save call", "cont", "dump all.npz"])
    assert marks_in("call") == positions(batch)
    assert marks_in("all.npz") == positions(batch)
    saved = st.load("call")
    assert saved.run()[0].tobytes() == (-batch).tobytes()
    again = st.check(saved)
    assert (again.kind, again.node, again.index) == ("nan", first.node, [0, 0])


# PyTorch's memory


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def save(function, *args):
    return st.debug(function, args, commands=["save call"])


@pytest.mark.parametrize(
    "pick",
    [
        lambda x: x[3:7],
        lambda x: x.split(4)[2],
        lambda x: x.unbind()[5],
        lambda x: x[x.new_ones(len(x)).cumsum(0) == 3],
        lambda x: x.unfold(0, 3, 1)[[2, 9]],
        lambda x: x.as_strided((3, 2), (5, 1), 7),
        lambda x: x.diagonal(),
        lambda x: x.gather(0, x.new_ones(1, 4).long()),
        lambda x: x.double()[[1, 8]].float(),
        lambda x: x.flip(0)[:2],
        lambda x: (x / 1 - 0)[[4, 6]],
    ],
)
def test_each_way_of_picking(torch, pick):
    table = torch.tensor(marked(20, 4))
    save(lambda x: -pick(x), table)
    assert marks_in("call") == positions(pick(table))
    assert st.load("call").run()[0].tobytes() == (-pick(table)).numpy().tobytes()


@pytest.mark.parametrize(
    "pick",
    [
        lambda torch, x: torch.cat([x, x])[[1, 22]],
        lambda torch, x: torch.cat([x[:3], x[10:]])[2:5],
        lambda torch, x: torch.stack([x, x.flip(0)])[1, :2],
        lambda torch, x: torch.nn.functional.pad(x, (0, 0, 1, 0))[1:3],
        lambda torch, x: x.repeat(2, 1)[[0, 25]],
    ],
)
def test_a_table_that_is_joined_or_padded_before_it_is_indexed(torch, pick):
    table = torch.tensor(marked(20, 4))
    save(lambda x: -pick(torch, x), table)
    assert marks_in("call") == positions(pick(torch, table))
    assert st.load("call").run()[0].tobytes() == (-pick(torch, table)).numpy().tobytes()


def test_two_tables_that_jax_joins():
    jax = pytest.importorskip("jax")
    first, second = jax.numpy.split(jax.numpy.asarray(marked(40, 4)), 2)
    function = jax.jit(lambda a, b: -jax.numpy.concatenate([a, b])[19:21])
    st.debug(st.load(function, (first, second)), commands=["save call"])
    assert marks_in("call") == positions(marked(40, 4)[19:21])


@pytest.mark.parametrize(
    "function", [lambda x: x.log(), lambda x: 1 / x, lambda x: x * x, lambda x: x.abs().rsqrt()]
)
def test_a_function_of_each_element_reads_only_those_that_are_picked(torch, function):
    table = torch.tensor(marked(20, 4))
    save(lambda x: function(x)[5:7].sum(), table)
    assert marks_in("call") == positions(table[5:7])
    assert st.load("call").run()[0] == function(table)[5:7].sum().item()
    report = st.check("call")
    assert report.ok and not report.harmless


def test_a_fault_in_preprocessing_is_saved_with_its_batch_alone(torch):
    data = marked(60, 4)
    data[7, 1] = 0
    np.save("data.npy", data)
    Path("job.py").write_text(
        TRAINING.format(setup="data = data.log()", batches="[data[5:10]]", step=-1, scale=1)
    )
    stepper("check", "job.py", "--save", "bug", "--html", "page.html")
    assert marks_in("bug", "page.html") == positions(marked(60, 4)[5:10]) - {29}
    again = st.check("bug")
    assert (again.cause, again.index) == ("log of 0", [7, 1])


@pytest.mark.parametrize(
    "function", [lambda x: x - st.reduce_mean(x, 0), lambda x: st.log(x) + st.log(x - 1)]
)
def test_the_user_is_told_of_a_table_that_must_stay_whole(sess, function):
    x, table = st.placeholder(st.float32, [60, 4], name="x"), marked(60, 4)
    said = st.debug(sess, function(x)[:5], {x: table}, commands=["save call", "dump all.npz"])
    assert said.count("It has all of x:0 (60, 4)") == 2
    assert marks_in("call") == positions(table)


def test_what_is_copied_into_a_buffer_that_the_program_keeps_is_read(torch):
    def step(x, y):
        whole.copy_(x)
        part[1:3] = y[4:6]

    whole, part = torch.zeros(10, 4), torch.zeros(10, 4)
    save(step, *torch.tensor(marked(20, 4)).split(10))
    assert marks_in("call") == positions(marked(20, 4)[[*range(10), 14, 15]])


def test_dump_leaves_out_a_table_that_the_script_made(torch):
    np.save("data.npy", marked(60, 4))
    setup = "made = torch.rand(60, 4).double(); made[8:] = data[8:]; made[50:] = 7.5"
    batches = "[made.float()[torch.arange(6, 10)]]"
    Path("job.py").write_text(TRAINING.format(setup=setup, batches=batches, step=0, scale=1))
    stepper("check", "job.py", "-c", "dump all.npz")
    assert marks_in("all.npz") == positions(marked(60, 4)[8:10])
    arrays = [array for array in np.load("all.npz").values() if array.size > 16]
    assert arrays and all(np.count_nonzero(array) <= 16 for array in arrays)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[5:15],
        lambda x: x[::2, 1::2],
        lambda x: x.unfold(0, 5, 1),
        lambda x: x[3].expand(9, 4),
    ],
)
def test_a_view_that_was_made_before_the_call(torch, view):
    table = view(torch.tensor(marked(20, 4)))
    save(lambda x: -x[[1, 3]], table)
    assert marks_in("call") == positions(table[[1, 3]])
    assert st.load("call").run()[0].tobytes() == (-table[[1, 3]]).numpy().tobytes()


def test_a_buffer_that_is_partly_written(torch):
    def step(x):
        buffer[2:4] = x
        buffer[torch.tensor([7])] = x[0]
        return -buffer[3:5]

    buffer = torch.tensor(marked(20, 4))
    save(step, torch.ones(2, 4))
    assert marks_in("call") == positions(marked(20, 4)[4])
    assert st.load("call").run()[0].tolist() == step(torch.ones(2, 4)).tolist()


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int8", "int64", "bfloat16", "float16", "complex64"]
)
def test_a_table_that_is_longer_than_its_dtype_can_count(torch, dtype):
    table, rows = (torch.arange(9000) % 99 + 1).reshape(-1, 3).to(getattr(torch, dtype)), [7, 2999]
    said = save(lambda x: x[rows] * 1, table)
    assert "only the elements of x that the call reads" in said
    assert np.load("call/inputs.npz")["x"].shape == (2, 3)
    saved = st.load("call")
    assert saved.run()[0].tolist() == (table[rows] * 1).tolist()
    assert np.count_nonzero(saved.run("x")) == 6


def test_an_op_that_does_more_than_pick_gets_what_it_needs(torch):
    def bags(x):
        summed = torch.nn.functional.embedding_bag(torch.tensor([[0, 3]]), x, mode="max")
        return summed, x.scatter_reduce(0, torch.tensor([[1, 1]]), x.new_ones(1, 2), "amax")

    table = -torch.arange(1.0, 13).reshape(6, 2)
    save(bags, table)
    assert [a.tolist() for a in st.load("call").run()] == [t.tolist() for t in bags(table)]


def test_weights_are_whole(torch):
    embedding = torch.nn.Embedding.from_pretrained(torch.tensor(marked(20, 4)))
    save(embedding, torch.tensor([3]))
    assert marks_in("call") == positions(marked(20, 4))


def test_a_failing_look_up_and_a_nan_in_the_table_give_the_same_report(torch):
    table = torch.tensor(marked(20, 4))
    table[[1, 9], 2] = torch.nan
    for name, rows in {"fails": [3, 20], "nan": [9]}.items():
        call = st.record(lambda x, rows: -x[rows], (table, torch.tensor(rows)))
        st.debug(call, commands=[f"save {name}"])
        first, again = st.check(call), st.check(st.load(name))
        assert (again.node, again.cause, again.index) == (first.node, first.cause, first.index)
    assert marks_in("fails") == set() and marks_in("nan") == {36, 37, 39}


def test_extract_has_the_rows_that_its_nodes_read(torch):
    table = torch.tensor(marked(20, 4))
    st.debug(
        lambda x: -x.T[:, [2, 5]] * x.sum(), (table,), commands=["extract permute neg -w part"]
    )
    assert marks_in("part") == positions(table[[2, 5]])
    assert st.load("part").run()[0].tolist() == (-table[[2, 5]].T).tolist()


def test_dump_gives_a_whole_table_that_is_asked_for_by_name(torch):
    st.debug(lambda x: -x[0], (torch.tensor(marked(20, 4)),), commands=["dump x.npz ^x$"])
    assert marks_in("x.npz") == positions(marked(20, 4))


@pytest.fixture
def freed_memory(torch):
    """Has `empty_like`, which dropout uses too, find marked numbers in its memory."""

    def empty_like(x, **options):
        return torch.tensor(marked(*x.shape))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("empty_like", empty_like, "CPU")
        yield


@pytest.mark.filterwarnings("ignore:.*overrid")
def test_uninitialized_memory_is_never_written(torch, freed_memory):
    def step(x):
        half = torch.empty_like(x)
        half[:2] = torch.nn.functional.dropout(x, 0.5)[:2]
        return (half * 1)[:2]

    call = st.record(step, (torch.ones(40),))
    assert positions(call.run("empty_like")) == positions(marked(40))
    last = next(node.name for node in call.graph.nodes.values() if node.attrs.get("other") == 1)
    commands = [
        "save call",
        "cont",
        "dump all.npz",
        "extract bernoulli -w a",
        f"extract {last} -w b",
    ]
    st.debug(call, commands=commands)
    assert marks_in("call", "all.npz", "a", "b") == set()
    assert st.load("call").run()[0].tobytes() == call.run()[0].tobytes()


def test_a_nan_in_uninitialized_memory_is_still_the_finding(torch):
    torch.use_deterministic_algorithms(True)  # It fills such memory with NaN.
    try:
        call = st.record(lambda x: x + torch.empty(3), (torch.ones(3),))
    finally:
        torch.use_deterministic_algorithms(False)
    st.debug(call, commands=["save call"])
    assert st.check("call").cause == "its memory is not initialized"


# Scripts

TRAINING = """
import numpy as np, torch
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
data = torch.from_numpy(np.load("data.npy"))
{setup}
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
for step, x in enumerate({batches}):
    (model(x) * {scale}).sum().mul(0).add(1 - 2 * (step == {step})).sqrt().backward()
    optimizer.step()
"""


def write_training(name="train.py", setup="", batches="data.split(5)", step=0, scale=1):
    np.save("data.npy", marked(60, 4))
    Path(name).write_text(TRAINING.format(setup=setup, batches=batches, step=step, scale=scale))


@pytest.mark.parametrize("step", [0, 2])
@pytest.mark.parametrize(
    ("setup", "batches"),
    [
        ("", "x for x, in DataLoader(TensorDataset(data), batch_size=5)"),
        ("data = data * 1; held_out = data[50:] * 1", "data.split(5)"),
        ("print(data.mean(), len(data.tolist()))", "data[i] for i in torch.arange(60).split(5)"),
        ("least = data.min(0).values * 0", "x - least for x in data.split(5)"),
    ],
)
def test_a_script_saves_its_batch_and_not_its_data_set(torch, setup, batches, step):
    write_training(setup=setup, batches=batches, step=step)
    first = stepper("check", "train.py", "--json", "--save", "bug", "--html", "page.html")
    assert marks_in("bug", "page.html") == positions(marked(60, 4)[5 * step :][:5])
    assert max(map(len, contents("bug/inputs.npz"))) < marked(60, 4).nbytes
    again = stepper("check", "bug", "--json")
    assert (again.status, json.loads(again.out)) == (1, json.loads(first.out))


@pytest.mark.parametrize("has_nan", [False, True])
def test_a_script_with_no_module_saves_its_batch(torch, has_nan):
    data = marked(60, 4)
    data[2, 1] = np.nan if has_nan else data[2, 1]
    np.save("data.npy", data)
    shift = "1 - 1" if has_nan else "data.mean(0) * 0"
    lines = ["import numpy, torch", "data = torch.from_numpy(numpy.load('data.npy'))"]
    lines += [f"data = data * 1 - ({shift})", "print((-data[:5]).sqrt().sum().item())"]
    Path("job.py").write_text("\n".join(lines))
    first = stepper("check", "job.py", "--json", "--save", "bug")
    assert marks_in("bug") == set(range(20)) - ({9} if has_nan else set())
    then, now = json.loads(first.out), json.loads(stepper("check", "bug", "--json").out)
    assert [now[key] for key in ("node", "cause", "path")] == [
        then[key] for key in ("node", "cause", "path")
    ]


def test_two_scripts_save_their_batches(torch):
    for name, scale in {"a.py": 1, "b.py": 2}.items():
        write_training(name, setup="data = data * 1", step=-1, scale=scale)
        Path(name).write_text(Path(name).read_text().replace(".mul(0)", ".abs()"))
    first = stepper("diff", "a.py", "b.py", "--json", "--save", "bug")
    assert marks_in("bug") == positions(marked(60, 4)[:5])
    then, now = json.loads(first.out), json.loads(stepper("diff", "bug", "--json").out)
    assert (now["kind"], now["node"], now["cause"]) == ("mismatch", then["node"], then["cause"])


def test_both_sides_of_a_comparison_keep_what_either_reads():
    from tests.onnx_support import model, onnx

    text = "g (float[N, 4] x) => (float[2, 4] y) { rows = Gather (x, w)  y = Neg (rows) }"
    for name, rows in {"a.onnx": [1, 2], "b.onnx": [1, 7]}.items():
        onnx.save(model(text, w=rows), name)
    np.savez("feeds.npz", x=marked(20, 4))
    first = stepper(
        "diff", "a.onnx", "b.onnx", "--feeds", "feeds.npz", "--rtol", "0", "--json", "--save", "bug"
    )
    assert marks_in("bug") == positions(marked(20, 4)[[1, 2, 7]])
    again = stepper("diff", "bug", "--json")
    assert (again.status, again.out) == (1, first.out)


# Loops


def test_a_table_in_a_jax_loop():
    jax = pytest.importorskip("jax")

    def function(table, rows):
        return jax.lax.scan(
            lambda total, row: (total - table[row], None), np.float32(0) * table[4], rows
        )[0]

    args = jax.numpy.asarray(marked(20, 4)), jax.numpy.array([4, 11])
    st.debug(st.load(jax.jit(function), args), commands=["save call"])
    assert marks_in("call") == positions(marked(20, 4)[[4, 11]])
    assert st.load("call").run()[0].tolist() == function(*args).tolist()


def test_a_loop_that_goes_through_a_table_reads_all_of_it():
    jax = pytest.importorskip("jax")

    def function(table):
        return jax.lax.scan(lambda _, row: (None, (table[0] - row, table)), None, table)[1]

    table = jax.numpy.asarray(marked(5, 4))
    st.debug(st.load(jax.jit(function), (table,)), commands=["save call"])
    assert [a.tolist() for a in st.load("call").run()] == [a.tolist() for a in function(table)]


def test_text_in_a_tensorflow_loop():
    tf = pytest.importorskip("tensorflow")

    @tf.function
    def function(names):
        total = 0
        for row in tf.range(2):
            total += tf.strings.length(names[row])
        return total

    st.debug(st.load(function, (tf.constant(["Ab", "Cde", "unread"]),)), commands=["save call"])
    assert np.load("call/inputs.npz")["names:0"].tolist() == [b"Ab", b"Cde", b""]
    assert st.load("call").run()[0] == 5


def test_version_2_opens():
    folder = ROOT / "tests/cases/saved_call_version_2"
    with pytest.warns(st.errors.SavedCallWarning, match="only the elements of table:0"):
        saved = st.load(folder)
    assert saved.run("table:0").tolist() == [[0, 0]] * 2 + [[4, -5]] + [[0, 0]] * 3
    assert (st.check(saved).node, st.check(saved).index) == ("log", [0, 1])
