"""Extensions of numba for kernels: typed pointers, records in raw memory, and inline LLVM IR."""

import inspect
import operator
import struct
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, TypeVar, cast, get_type_hints

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.extending import intrinsic, overload

from .kernel_cache import KernelCache, get_cache_directory

Record = TypeVar("Record")

# In a kernel, these support indexing, addition and null tests as in C. In a Python record, they are addresses.
Bytes = Annotated[Any, types.CPointer(types.uint8)]
Floats = Annotated[Any, types.CPointer(types.float32)]
Ints = Annotated[Any, types.CPointer(types.int64)]
Float32 = Annotated[Any, types.float32]
Pointer = Annotated[Any, None]  # to any type
Ir = Any  # one of llvmlite's builders, types or values

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
SCALARS = {int: types.int64, float: types.float64, bool: types.boolean, None: types.void}
OPTIONS = {"error_model": "numpy", "_nrt": False}


def get_numba_type(annotation: Any) -> Any:
    return annotation.__metadata__[0] if hasattr(annotation, "__metadata__") else SCALARS[annotation]


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` for inlining into other kernels. Python cannot call it."""
    return cast(Function, njit(function, no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **OPTIONS))


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Ir]], Callable[..., Any]]:
    """Make `emit(builder, *values)`, which writes LLVM instructions, callable from kernels."""

    def define(emit: Callable[..., Ir]) -> Callable[..., Any]:
        def generate(context: Any, builder: Ir, _: Any, values: list[Ir]) -> Ir:
            value = emit(builder, *values)
            return context.get_dummy_value() if result is None else value

        def infer(_: Any, *argument_types: Any) -> Any:
            expected = (
                get_numba_type(parameter) or actual
                for parameter, actual in zip(parameters, argument_types, strict=True)
            )
            return get_numba_type(result)(*expected), generate

        signature_parameters = [
            inspect.Parameter(f"_{i}", inspect.Parameter.POSITIONAL_OR_KEYWORD) for i in range(len(parameters) + 1)
        ]
        infer.__signature__ = inspect.Signature(signature_parameters)  # type: ignore[attr-defined]  # numba needs a fixed arity
        return cast(Callable[..., Any], intrinsic(infer))

    return define


def emit_call(builder: Ir, name: str, result: Ir, *arguments: Ir) -> Ir:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_indirect_call(builder: Ir, address: Ir, *arguments: Ir) -> None:
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(address, signature.as_pointer()), arguments)


def emit_load(builder: Ir, pointer: Ir, value_type: Ir) -> Ir:
    return builder.load(builder.bitcast(pointer, value_type.as_pointer()), align=1)


def emit_store(builder: Ir, pointer: Ir, value: Ir) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


as_bytes = primitive(Bytes, Pointer)(lambda builder, pointer: builder.bitcast(pointer, I8.as_pointer()))
as_floats = primitive(Floats, Pointer)(lambda builder, pointer: builder.bitcast(pointer, F32.as_pointer()))
as_ints = primitive(Ints, Pointer)(lambda builder, pointer: builder.bitcast(pointer, I64.as_pointer()))
to_pointer = primitive(Bytes, int)(lambda builder, address: builder.inttoptr(address, I8.as_pointer()))
_is_not_null = primitive(bool, Pointer)(lambda builder, pointer: cgutils.is_not_null(builder, pointer))


def _infer_add_offset(_: Any, pointer: Any, count: Any) -> Any:
    return pointer(pointer, types.int64), lambda _, builder, __, values: builder.gep(values[0], values[1:])


def _infer_unpack(_: Any, record: Any, pointer: Any) -> Any:
    hints = get_type_hints(record.instance_class, include_extras=True)
    result = types.BaseTuple.from_types([get_numba_type(hint) for hint in hints.values()], record.instance_class)

    def generate(context: Any, builder: Ir, _: Any, values: list[Ir]) -> Ir:
        return emit_load(builder, values[1], context.get_value_type(result))

    return result(record, pointer), generate


_add_offset = intrinsic(_infer_add_offset)
overload(operator.add)(lambda p, n: (lambda p, n: _add_offset(p, n)) if isinstance(p, types.CPointer) else None)
overload(bool)(lambda p: (lambda p: _is_not_null(p)) if isinstance(p, types.CPointer) else None)

unpack_record: Callable[[type[Record], Pointer], Record] = intrinsic(_infer_unpack)


@cache
def _get_struct(record: type) -> struct.Struct:
    return struct.Struct("".join("d" if hint is float else "q" for hint in get_type_hints(record).values()))


def pack_record(record: tuple[Any, ...]) -> bytes:
    """Serialize a NamedTuple as the 8-byte fields that `unpack_record(record_type, pointer)` reads in a kernel."""
    return _get_struct(type(record)).pack(*record)


@cache
def compile_function(function: Callable[..., None]) -> Any:
    """Compile `function` with C's calling convention. Kernels call its `address`, and Python its `ctypes`."""
    parameters = [get_numba_type(parameter.annotation) for parameter in inspect.signature(function).parameters.values()]
    callback: Any = CFunc(function, (tuple(parameters), types.void), locals={}, options=OPTIONS)
    callback._cache = KernelCache(function, get_cache_directory())
    callback.compile()
    return callback
