"""onnxruntime's own converters, which the benchmarks and the tests hold stepper against."""

import copy


class Samples:
    """Feeds to calibrate a quantiser on."""

    def __init__(self, *feeds):
        self._left = iter(feeds)

    def get_next(self):
        return next(self._left, None)

    def __iter__(self):
        return self._left


def in_float16(proto, block_list):
    """A copy of a model in which only these nodes, the inputs and the outputs are float32."""
    from onnxruntime.transformers.onnx_model import OnnxModel

    converter = OnnxModel(copy.deepcopy(proto))
    converter.convert_float_to_float16(
        use_symbolic_shape_infer=False, keep_io_types=True, node_block_list=block_list
    )
    # Its own one pass leaves a float16 cast in front of a Cast that is blocked.
    converter.remove_cascaded_cast_nodes()
    return converter.model


def four_bit_quantiser(proto, **options):
    """What quantises a model's weights alone. onnxruntime 1.22 renamed it."""
    try:
        from onnxruntime.quantization.matmul_nbits_quantizer import (
            MatMulNBitsQuantizer as Quantiser,
        )
    except ModuleNotFoundError:
        from onnxruntime.quantization.matmul_4bits_quantizer import (
            MatMul4BitsQuantizer as Quantiser,
        )
    return Quantiser(proto, **options)
