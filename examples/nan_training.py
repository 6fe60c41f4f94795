"""A classifier whose loss turns NaN once it is sure of itself.

Find out why with: stepper check examples/nan_training.py
"""

import numpy as np

import stepper as st

points = np.float32([[-9, -6], [-1, 0], [-2, 1], [1, 0.5], [0.5, -1], [8, 7]])
classes = np.int32([0, 0, 0, 1, 1, 1])

x = st.placeholder(st.float32, [None, 2], name="x")
labels = st.placeholder(st.int32, [None], name="labels")
w = st.Variable(st.zeros([2, 2]), name="w")
p = st.nn.softmax(st.matmul(x, w, name="logits"), name="p")
log_p = st.log(p, name="log_p")
loss = st.negative(st.reduce_mean(st.one_hot(labels, 2) * log_p), name="loss")
train = st.train.MomentumOptimizer(0.5, 0.9).minimize(loss, name="train")

with st.Session() as sess:
    sess.run(st.global_variables_initializer())
    for step in range(1, 31):
        value, _ = sess.run([loss, train], {x: points, labels: classes})
        if step % 10 == 0:
            print(f"step {step}: loss {value:.4f}")
