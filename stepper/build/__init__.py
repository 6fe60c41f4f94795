"""What makes a native graph: ops, variables and gradients, under TensorFlow 1's names."""

from stepper.build import arrays, math, sparse, tensor

tensor.OPERATORS.update(vars(math), subscript=arrays.subscript, component=sparse.component)
