"""Two graphs that fail when they run. With --debug, the prompt stops at the failing node.

Try: python examples/debug_errors.py --error shape_mismatch --debug
"""

import argparse
import tempfile
from pathlib import Path

import stepper as st


def truth(text: str) -> bool:
    """The value of a flag, as in `--debug true`."""
    return bool(("false", "true").index(text.lower()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    errors = ["shape_mismatch", "uninitialized_variable", "no_error"]
    parser.add_argument("--error", choices=errors, default="shape_mismatch")
    parser.add_argument("--debug", nargs="?", const=True, type=truth, help="open the prompt")
    parser.add_argument("--ui_type", choices=["curses", "readline"], default="curses")
    parser.add_argument(
        "--use_random_config_path",
        nargs="?",
        const=True,
        type=truth,
        help="keep settings in a temporary file",
    )
    args = parser.parse_args()

    ph_float = st.placeholder(st.float32, name="ph_float")
    x = st.transpose(ph_float, name="x")
    v = st.Variable([[-2.0], [-3.0], [6.0]], name="v")
    m = st.constant([[0.0, 1.0, 2.0], [-4.0, -1.0, 0.0]], name="m")
    y = st.matmul(m, x, name="y")
    z = st.matmul(m, v, name="z")

    with tempfile.TemporaryDirectory() as folder:
        sess = st.Session()
        if args.debug:
            config = Path(folder, "settings.json") if args.use_random_config_path else None
            sess = st.LocalCLIDebugWrapperSession(
                sess, ui_type=args.ui_type, config_file_path=config
            )
        if args.error == "shape_mismatch":
            print(sess.run(y, feed_dict={ph_float: [[0.0], [1.0], [2.0]]}))
        elif args.error == "uninitialized_variable":
            print(sess.run(z))
        else:
            print(sess.run(y, feed_dict={ph_float: [[0.0, 1.0, 2.0]]}))


if __name__ == "__main__":
    main()
