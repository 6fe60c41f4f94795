"""Adds int32 matrices up to a Fibonacci number. Past position 46 they overflow.

Try: python examples/debug_fibonacci.py --length 50 --debug
"""

import argparse

import numpy as np

import stepper as st


def truth(text: str) -> bool:
    """The value of a flag, as in `--debug true`."""
    return bool(("false", "true").index(text.lower()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensor_size", type=int, default=1, help="each matrix's side")
    parser.add_argument("--length", type=int, default=20, help="the position in the sequence")
    parser.add_argument("--debug", nargs="?", const=True, type=truth, help="open the prompt")
    parser.add_argument("--tensorboard", metavar="LOGDIR", help="write the run for TensorBoard")
    args = parser.parse_args()
    if args.debug and args.tensorboard:
        parser.error("--debug and --tensorboard are mutually exclusive")
    if args.length < 1 or args.tensor_size < 1:
        parser.error("--length and --tensor_size must be at least 1")

    ones = np.ones((args.tensor_size, args.tensor_size), np.int32)
    before, last = st.Variable(ones, name="node_00"), st.Variable(ones, name="node_01")
    for position in range(2, args.length):
        before, last = last, st.add(before, last, name=f"node_{position:02}")

    sess = st.Session()
    sess.run(st.global_variables_initializer())
    if args.debug:
        sess = st.LocalCLIDebugWrapperSession(sess)
        sess.add_tensor_filter("has_negative", lambda datum, tensor: (tensor < 0).any())
    elif args.tensorboard:
        try:
            sess = st.TensorBoardDebugWrapperSession(sess, args.tensorboard)
        except st.errors.StepperError as error:
            parser.error(str(error))
    with sess:
        print(f"Fibonacci number at position {args.length}:\n{sess.run(last)}")


if __name__ == "__main__":
    main()
