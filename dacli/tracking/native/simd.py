"""A numba type for `LANE_COUNT` doubles in vector registers, with the arithmetic of a float.

The maps are written as scalar code. Compiled with this type, they use vector instructions whatever loops and
branches they hold. Every lane runs the same instructions, and only `fma` fuses, so a particle's result does
not depend on its lane or block.
"""

# numba's base classes and decorators are untyped.
# mypy: allow-subclassing-any, allow-untyped-decorators

import math
import operator
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_global

from dacli.tracking.native.program import FIELDS, LANE_COUNT

type Real = Any
"""A float, or one float per lane."""
type Mask = Any
"""A bool, or one bool per lane."""
type Particle = Any
"""A record with the attributes `program.FIELDS`, each a `Real`."""

_VECTOR = ir.VectorType(ir.DoubleType(), LANE_COUNT)
_MASK = ir.VectorType(ir.IntType(1), LANE_COUNT)


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Let compiled code call `function`, inlined. From Python it remains a plain function."""
    extending.register_jitable(forceinline=True, error_model="numpy", _nrt=False)(function)
    return function


def fma(a: Real, b: Real, c: Real) -> Real:
    """Return a·b + c, with a single rounding where the processor can."""
    return a * b + c


def select(mask: Mask, if_true: Real, if_false: Real) -> Real:
    """Choose a value in each lane."""
    return if_true if mask else if_false


def any_lane(mask: Mask) -> bool:
    """Return whether `mask` holds in any lane. Use it only to skip work whose result would be discarded."""
    return bool(mask)


class _VectorType(types.Type):
    def unify(self, typing_context: Any, other: Any) -> Any:
        return self if self.name == "Vector" and isinstance(other, types.Float) else None


class _GroupType(types.Type):
    """A pointer to one vector for each of `FIELDS`."""


_vector, _mask, _group = _VectorType("Vector"), _VectorType("Mask"), _GroupType("Group")


@extending.register_model(_VectorType)
@extending.register_model(_GroupType)
class _Model(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        llvm_types = {_vector: _VECTOR, _mask: _MASK, _group: _VECTOR.as_pointer()}
        super().__init__(manager, numba_type, llvm_types[numba_type])


@extending.infer_getattr
class _GroupAttributes(AttributeTemplate):
    key = _GroupType

    def generic_resolve(self, group_type: Any, name: str) -> Any:
        return _vector if name in FIELDS else None


@extending.lower_getattr_generic(_GroupType)
def _load_field(context: Any, builder: Any, group_type: Any, group: Any, name: str) -> Any:
    return builder.load(builder.gep(group, [cgutils.intp_t(FIELDS.index(name))]), align=8)


@extending.lower_setattr_generic(_GroupType)
def _store_field(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    group, value = arguments
    builder.store(value, builder.gep(group, [cgutils.intp_t(FIELDS.index(name))]), align=8)


@extending.lower_cast(types.Number, _VectorType)
def _broadcast_scalar(context: Any, builder: Any, from_type: Any, to_type: Any, value: Any) -> Any:
    indices = ir.Constant(ir.VectorType(cgutils.int32_t, LANE_COUNT), None)
    scalar = context.cast(builder, value, from_type, types.float64)
    first_lane = builder.insert_element(ir.Constant(_VECTOR, None), scalar, cgutils.int32_t(0))
    return builder.shuffle_vector(first_lane, first_lane, indices)


def _define_function(
    function: Callable[..., Any], arity: int, emit: Callable[..., Any], result_type: Any = _vector
) -> None:
    """Compile a call of `function` that has a vector argument by `emit`, with its numbers broadcast."""

    class Template(AbstractTemplate):
        def generic(self, argument_types: Any, keywords: Any) -> Any:
            return result_type(*argument_types) if _VectorType in map(type, argument_types) else None

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = (
            context.cast(builder, value, kind, _vector) if isinstance(kind, types.Number) else value
            for value, kind in zip(arguments, signature.args, strict=True)
        )
        return emit(builder, *operands)

    infer_global(function)(Template)
    for operand_types in product((_VectorType, types.Number, types.Boolean), repeat=arity):
        if _VectorType in operand_types:
            extending.lower_builtin(function, *operand_types)(generate_code)


def _call_llvm(name: str, builder: Any, *operands: Any) -> Any:
    function_type = ir.FunctionType(_VECTOR, [_VECTOR] * len(operands))
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.v{LANE_COUNT}f64")
    return builder.call(function, operands)


def _compare_lanes(symbol: str, builder: Any, a: Any, b: Any) -> Any:
    return builder.fcmp_ordered(symbol, a, b)


def _reduce_mask(builder: Any, mask: Any) -> Any:
    bits = ir.IntType(LANE_COUNT)
    return builder.icmp_unsigned("!=", builder.bitcast(mask, bits), bits(0))


def _define_arithmetic() -> None:
    _define_function(operator.neg, 1, ir.IRBuilder.fneg)
    _define_function(abs, 1, partial(_call_llvm, "fabs"))
    for name in "sqrt", "exp", "sin", "cos", "asin":
        _define_function(getattr(math, name), 1, partial(_call_llvm, name))
    for name, instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
        for prefix in "", "i":
            _define_function(getattr(operator, prefix + name), 2, getattr(ir.IRBuilder, instruction))
    for name, symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
        _define_function(getattr(operator, name), 2, partial(_compare_lanes, symbol), _mask)
    for name in "and_", "or_", "xor":
        _define_function(getattr(operator, name), 2, getattr(ir.IRBuilder, name), _mask)
    _define_function(fma, 3, partial(_call_llvm, "fmuladd"))
    _define_function(select, 3, ir.IRBuilder.select)
    _define_function(any_lane, 1, _reduce_mask, types.boolean)
    for function in select, any_lane:  # For calls without a vector, such as on a beam's fixed sizes.
        jit_inline(function)


_define_arithmetic()


@extending.intrinsic(prefer_literal=True)
def allocate_vectors(typing_context: Any, count: Any) -> Any:
    """Return a pointer to the doubles of `count` vectors on the caller's stack, aligned to a cache line.

    That also makes LLVM align the registers that it spills. Otherwise some straddle two cache lines,
    depending on where a process's stack starts, and that process runs 30% slower.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = cgutils.alloca_once(builder, _VECTOR, size=count.literal_value)
        vectors.align = 64
        return builder.bitcast(vectors, ir.DoubleType().as_pointer())

    return types.CPointer(types.float64)(count), generate_code


@extending.intrinsic
def get_group(typing_context: Any, block: Any, group_index: Any) -> Any:
    """Return a view of one group of `block`, whose shape is (group_count, len(FIELDS), LANE_COUNT)."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(block)(context, builder, arguments[0]).data
        groups = builder.bitcast(data, context.get_value_type(_group))
        return builder.gep(groups, [builder.mul(arguments[1], cgutils.intp_t(len(FIELDS)))])

    return _group(block, types.intp), generate_code
