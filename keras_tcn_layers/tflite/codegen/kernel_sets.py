"""Running a TFLite model with each of LiteRT's CPU kernel sets."""

from ai_edge_litert.interpreter import Interpreter, OpResolverType

from keras_tcn_layers.runtime import TFLiteModel

# The default set is XNNPACK. An app can disable it, and a built-in kernel may use the reference code on
# another processor.
ALTERNATIVE_KERNEL_SETS = (OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES, OpResolverType.BUILTIN_REF)


class KernelSetModel(TFLiteModel):
    """A `TFLiteModel` that runs with a specific set of LiteRT kernels.

    Args:
        content: The serialized TFLite model.
        kernel_set: The op resolver that selects the kernels.
    """

    def __init__(self, content: bytes, kernel_set: OpResolverType) -> None:
        self._kernel_set = kernel_set
        super().__init__(content)

    def _create_interpreter(self, content: bytes, num_threads: int) -> None:
        self._interpreter = interpreter = Interpreter(
            model_content=content, num_threads=num_threads, experimental_op_resolver_type=self._kernel_set
        )
        interpreter.allocate_tensors()
        self._set_tensor = interpreter.set_tensor
        self._get_tensor = interpreter.get_tensor
        self._invoke_graph = interpreter.invoke
