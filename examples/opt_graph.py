"""A small graph with variables, a placeholder and an optimizer.

Step through it with: python -m stepper examples/opt_graph.py
"""

import stepper as st

a = st.Variable(10.0, name="a")
b = st.Variable(20.0, name="b")
c = st.add(a, b, name="c")
d = st.subtract(a, c, name="d")
e = st.multiply(c, d, name="e")
ph = st.placeholder(st.float32, shape=(2, 2), name="ph")
f = st.multiply(e, ph, name="f")
opt = st.train.GradientDescentOptimizer(0.1).minimize(e, name="opt")

with st.Session() as sess:
    sess.run(st.global_variables_initializer())
    value, _ = sess.run([f, opt], feed_dict={ph: [[1, 0], [0, 2]]})
    print("f =", value.tolist())
