"""Conversion between a `Module` and the TFLite FlatBuffer format."""

import functools
import re
from typing import Any, override

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_tcn_layers.tflite.ir.graph import (
    ABSENT,
    EntryPoint,
    Graph,
    Module,
    Op,
    Option,
    Quantization,
    Tensor,
)

# Kernels read constants directly from the FlatBuffer, with vector loads of up to 16 bytes.
ALIGNMENT = 16
_SCHEMA_VERSION = 3


def _get_enum_names(enum: type) -> dict[int, str]:
    """Return the member names of the schema class `enum`, keyed by value."""
    return {code: name for name, code in vars(enum).items() if not name.startswith("_")}


_OP_TYPES = _get_enum_names(schema.BuiltinOperator)
_DTYPES = {code: name.lower() for code, name in _get_enum_names(schema.TensorType).items()}
_ENUM_OPTIONS = {"padding": schema.Padding, "activation": schema.ActivationFunctionType}
# The options table of each op type that a pass creates. Parsed ops store theirs in `Op.options_type`.
_OPTIONS_TYPES = {
    "ADD": "AddOptions",
    "AVERAGE_POOL_2D": "Pool2DOptions",
    "CALL_ONCE": "CallOnceOptions",
    "CONCATENATION": "ConcatenationOptions",
    "CONV_2D": "Conv2DOptions",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "IF": "IfOptions",
    "MAX_POOL_2D": "Pool2DOptions",
    "MUL": "MulOptions",
    "PAD": "PadOptions",
    "SLICE": "SliceOptions",
    "SPLIT": "SplitOptions",
    "SUB": "SubOptions",
    "VAR_HANDLE": "VarHandleOptions",
}


@functools.cache
def _to_option_name(field_name: str) -> str:
    """Return the key in `Op.options` for the schema field `field_name`.

    >>> [_to_option_name(name) for name in ("strideW", "bodySubgraphIndex", "fusedActivationFunction")]
    ['stride_w', 'body_subgraph', 'activation']
    """
    name = re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", field_name)
    return "activation" if name == "fused_activation_function" else name.replace("subgraph_index", "subgraph")


def _to_int_tuple(values: np.ndarray | None) -> tuple[int, ...]:
    return () if values is None else tuple(map(int, values))


def parse_module(content: bytes) -> Module:
    """Return the module stored in `content`, the bytes of a TFLite model."""
    return _ModuleParser(content).parse_module()


def serialize_module(module: Module) -> bytes:
    """Return `module` as the bytes of a TFLite model."""
    return _ModuleSerializer(module).serialize_module()


def get_tensor_indices(graph: Graph) -> dict[Tensor, int]:
    """Return the index that each tensor of `graph` has in an interpreter after serialization."""
    return {tensor: index for index, tensor in enumerate(graph.list_tensors())}


class _ModuleParser:
    """Converts the schema objects of the TFLite model `content` to a `Module`."""

    def __init__(self, content: bytes) -> None:
        self._model = schema.ModelT.InitFromPackedBuf(content)
        self._graphs: dict[int, Graph] = {}

    def parse_module(self) -> Module:
        entry_points = {
            signature.signatureKey.decode(): EntryPoint(
                self._parse_graph(signature.subgraphIndex),
                [tensor_map.name.decode() for tensor_map in signature.inputs],
                [tensor_map.name.decode() for tensor_map in signature.outputs],
            )
            for signature in self._model.signatureDefs or []
        }
        metadata = {
            entry.name.decode(): self._read_buffer(entry.buffer) for entry in self._model.metadata or []
        }
        return Module(self._parse_graph(0), entry_points, metadata)

    def _read_buffer(self, buffer_index: int) -> bytes:
        data = self._model.buffers[buffer_index].data
        return b"" if data is None else bytes(data)

    def _parse_graph(self, subgraph_index: int) -> Graph:
        if subgraph_index not in self._graphs:
            subgraph = self._model.subgraphs[subgraph_index]
            # An omitted optional input has index -1, which selects `ABSENT`.
            tensors = [*map(self._parse_tensor, subgraph.tensors or []), ABSENT]
            self._graphs[subgraph_index] = Graph(
                tuple(tensors[i] for i in _to_int_tuple(subgraph.inputs)),
                tuple(tensors[i] for i in _to_int_tuple(subgraph.outputs)),
                tuple(self._parse_op(operator, tensors) for operator in subgraph.operators or []),
            )
        return self._graphs[subgraph_index]

    def _parse_tensor(self, schema_tensor: schema.TensorT) -> Tensor:
        shape = _to_int_tuple(schema_tensor.shape)
        dtype = _DTYPES[schema_tensor.type]
        value = None
        if data := self._read_buffer(schema_tensor.buffer):
            value = np.frombuffer(data, "uint8")
            if dtype != "string":
                value = value.view(dtype).reshape(shape)
        quantization = None
        parameters = schema_tensor.quantization
        if parameters and parameters.scale is not None:
            quantization = Quantization.from_scales(
                parameters.scale, int(parameters.zeroPoint[0]), parameters.quantizedDimension
            )
        name = (schema_tensor.name or b"").decode(errors="replace")
        shape_signature = _to_int_tuple(schema_tensor.shapeSignature)
        dynamic_shape = shape_signature if -1 in shape_signature else None
        return Tensor(shape, dtype, quantization, value, name, dynamic_shape)

    def _parse_op(self, operator: schema.OperatorT, tensors: list[Tensor]) -> Op:
        opcode = self._model.operatorCodes[operator.opcodeIndex]
        table = operator.builtinOptions or operator.builtinOptions2
        fields = {_to_option_name(name): value for name, value in vars(table).items()} if table else {}
        return Op(
            _OP_TYPES[max(opcode.builtinCode, opcode.deprecatedBuiltinCode)],
            tuple(tensors[i] for i in _to_int_tuple(operator.inputs)),
            tuple(tensors[i] for i in _to_int_tuple(operator.outputs)),
            {name: self._parse_option(name, value) for name, value in fields.items()},
            version=opcode.version,
            options_type=type(table).__name__.removesuffix("T") if table else None,
        )

    def _parse_option(self, name: str, value: Any) -> Option:
        if name in _ENUM_OPTIONS:
            return _get_enum_names(_ENUM_OPTIONS[name])[value]
        if name.endswith("subgraph"):
            return self._parse_graph(value)
        return _to_int_tuple(value) if isinstance(value, np.ndarray) else value


class _AlignedBuffer(schema.BufferT):
    """A buffer with the alignment that the schema declares and its generated code omits."""

    @override
    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(ALIGNMENT, len(self.data))
        return super().Pack(builder)


class _ModuleSerializer:
    """Converts `module` to schema objects and packs them."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._graph_indices = {graph: index for index, graph in enumerate(module.list_graphs())}
        # Buffer 0 is empty, and shared by all non-constant tensors.
        self._buffer_indices = {b"": 0}
        self._op_versions: dict[str, int] = {}
        for graph in self._graph_indices:
            for op in graph.ops:
                self._op_versions[op.op_type] = max(op.version, self._op_versions.get(op.op_type, 1))
        self._opcode_indices = {op_type: index for index, op_type in enumerate(self._op_versions)}

    def serialize_module(self) -> bytes:
        model = schema.ModelT(version=_SCHEMA_VERSION)
        model.operatorCodes = [
            self._build_opcode(op_type, version) for op_type, version in self._op_versions.items()
        ]
        model.subgraphs = [self._build_subgraph(graph) for graph in self._graph_indices]
        model.signatureDefs = [
            self._build_signature(key, entry_point, model.subgraphs)
            for key, entry_point in self._module.entry_points.items()
        ]
        model.metadata = [
            schema.MetadataT(name, self._add_buffer(data)) for name, data in self._module.metadata.items()
        ]
        buffers = [_AlignedBuffer(np.frombuffer(data, "uint8")) for data in self._buffer_indices if data]
        model.buffers = [schema.BufferT(), *buffers]
        builder = flatbuffers.Builder(1024)
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def _add_buffer(self, data: bytes) -> int:
        """Return the index of the buffer that contains `data`. Equal data shares one buffer."""
        return self._buffer_indices.setdefault(data, len(self._buffer_indices))

    def _build_opcode(self, op_type: str, version: int) -> schema.OperatorCodeT:
        code = getattr(schema.BuiltinOperator, op_type)
        one_byte_code = min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
        return schema.OperatorCodeT(deprecatedBuiltinCode=one_byte_code, version=version, builtinCode=code)

    def _build_subgraph(self, graph: Graph) -> schema.SubGraphT:
        tensor_indices = get_tensor_indices(graph)
        subgraph = schema.SubGraphT(tensors=list(map(self._build_tensor, tensor_indices)))
        tensor_indices[ABSENT] = -1
        subgraph.inputs = [tensor_indices[x] for x in graph.inputs]
        subgraph.outputs = [tensor_indices[y] for y in graph.outputs]
        subgraph.operators = [self._build_operator(op, tensor_indices) for op in graph.ops]
        return subgraph

    def _build_tensor(self, tensor: Tensor) -> schema.TensorT:
        schema_tensor = schema.TensorT(
            shape=list(tensor.shape), hasRank=True, shapeSignature=tensor.dynamic_shape
        )
        schema_tensor.type = getattr(schema.TensorType, tensor.dtype.upper())
        if tensor.is_constant:
            schema_tensor.buffer = self._add_buffer(tensor.array.tobytes())
        if quantization := tensor.quantization:
            schema_tensor.quantization = schema.QuantizationParametersT(
                scale=np.array(quantization.scales, "float32"),
                zeroPoint=np.full(len(quantization.scales), quantization.zero_point, "int64"),
                quantizedDimension=quantization.axis,
            )
        return schema_tensor

    def _build_operator(self, op: Op, tensor_indices: dict[Tensor, int]) -> schema.OperatorT:
        operator = schema.OperatorT(opcodeIndex=self._opcode_indices[op.op_type])
        operator.inputs = [tensor_indices[x] for x in op.inputs]
        operator.outputs = [tensor_indices[y] for y in op.outputs]
        options_type = op.options_type or _OPTIONS_TYPES.get(op.op_type)
        if options_type is None:
            assert not op.options, f"{op.op_type} is missing from _OPTIONS_TYPES"
            return operator
        table = getattr(schema, f"{options_type}T")()
        field_names = {_to_option_name(field_name): field_name for field_name in vars(table)}
        for name, value in op.options.items():
            setattr(table, field_names[name], self._encode_option(name, value))
        # The `BuiltinOptions` union is full, so newer ops use `BuiltinOptions2`.
        if hasattr(schema.BuiltinOptions, options_type):
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options_type)
            operator.builtinOptions = table
        else:
            operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, options_type)
            operator.builtinOptions2 = table
        return operator

    def _encode_option(self, name: str, value: Option) -> object:
        if name in _ENUM_OPTIONS:
            return getattr(_ENUM_OPTIONS[name], str(value))
        return self._graph_indices[value] if isinstance(value, Graph) else value

    def _build_signature(
        self, key: str, entry_point: EntryPoint, subgraphs: list[schema.SubGraphT]
    ) -> schema.SignatureDefT:
        subgraph_index = self._graph_indices[entry_point.graph]
        subgraph = subgraphs[subgraph_index]
        inputs = list(map(schema.TensorMapT, entry_point.input_names, subgraph.inputs, strict=True))
        outputs = list(map(schema.TensorMapT, entry_point.output_names, subgraph.outputs, strict=True))
        # Only inputs and outputs are named: naming every tensor takes about 10 % of an int8 model's size.
        for tensor_map in inputs + outputs:
            subgraph.tensors[tensor_map.tensorIndex].name = tensor_map.name
        return schema.SignatureDefT(
            inputs=inputs, outputs=outputs, signatureKey=key, subgraphIndex=subgraph_index
        )
