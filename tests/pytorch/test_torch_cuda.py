import copy

import numpy as np
import pytest

import stepper as st

torch = pytest.importorskip("torch")
nn = torch.nn

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("backward", [False, True])
def test_a_training_step_stays_on_the_gpu_and_is_undone(backward, module_of):
    body = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.ReLU(True), nn.Dropout())
    module = module_of(lambda self, x: self.body(x).square().sum(), body=body).cuda()
    x, twin = torch.randn(4, 2, 5, 5), copy.deepcopy(module)
    session, start = st.load(module, x.cuda() * 0, backward=backward), torch.cuda.get_rng_state()
    with st.NodeStepper(session, feed_dict={"x": x.numpy()}) as stepper:
        outputs = stepper.cont()
        assert stepper.run.root.value(session.graph.outputs[0]).is_cuda
        mean = stepper.get_tensor_value("body.1.running_mean")
    assert torch.equal(torch.cuda.get_rng_state(), start)
    assert not module.body[1].running_mean.any()
    loss = twin(x.cuda())
    expected = [loss, *(torch.autograd.grad(loss, list(twin.parameters())) if backward else ())]
    for found, wanted in zip([mean, *outputs], [twin.body[1].running_mean, *expected], strict=True):
        np.testing.assert_allclose(found, wanted.numpy(force=True), rtol=1e-4, atol=1e-4)
