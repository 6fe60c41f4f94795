"""A unit test that looks inside a graph, and tries a value that no feed could give."""

import stepper as st


def test_e_follows_an_injected_d():
    with st.Session(st.Graph()) as sess:
        a, b = st.Variable(10.0, name="a"), st.Variable(20.0, name="b")
        c = st.add(a, b, name="c")
        e = st.multiply(c, st.subtract(a, c, name="d"), name="e")
        sess.run(st.global_variables_initializer())

        with st.NodeStepper(sess, e) as s:
            assert s.cont("d") == -20
            s.override_tensor("d:0", 20.0)
            assert s.cont("e") == 600

        assert sess.run(e) == -600
