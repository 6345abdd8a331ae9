"""The numbers of the DXIL specification that DirectML's shaders use."""

from enum import IntEnum


class DxilOp(IntEnum):
    FABS = 6
    SATURATE = 7
    IS_NAN = 8
    IS_INF = 9
    IS_FINITE = 10
    COS = 12
    SIN = 13
    TAN = 14
    ACOS = 15
    ASIN = 16
    ATAN = 17
    COSH = 18
    SINH = 19
    TANH = 20
    EXP2 = 21
    FRACTION = 22
    LOG2 = 23
    SQRT = 24
    RSQRT = 25
    ROUND_NEAREST_EVEN = 26
    ROUND_DOWN = 27
    ROUND_UP = 28
    ROUND_TO_ZERO = 29
    REVERSE_BITS = 30
    COUNT_BITS = 31
    FIRST_BIT_LOW = 32
    FIRST_BIT_HIGH = 33
    FIRST_BIT_SIGNED_HIGH = 34
    FMAX = 35
    FMIN = 36
    IMAX = 37
    IMIN = 38
    UMAX = 39
    UMIN = 40
    IMUL = 41
    UMUL = 42
    UDIV = 43
    UADD_CARRY = 44
    USUB_BORROW = 45
    FMAD = 46
    FMA = 47
    IMAD = 48
    UMAD = 49
    EXTRACT_SIGNED_BITS = 51
    EXTRACT_BITS = 52
    INSERT_BITS = 53
    DOT2 = 54
    DOT3 = 55
    DOT4 = 56
    CREATE_HANDLE = 57
    CBUFFER_LOAD_LEGACY = 59
    BUFFER_LOAD = 68
    BUFFER_STORE = 69
    GET_DIMENSIONS = 72
    ATOMIC_BINARY = 78
    ATOMIC_COMPARE_EXCHANGE = 79
    BARRIER = 80
    THREAD_ID = 93
    GROUP_ID = 94
    THREAD_ID_IN_GROUP = 95
    FLAT_THREAD_ID_IN_GROUP = 96
    MAKE_DOUBLE = 101
    SPLIT_DOUBLE = 102
    BITCAST_I16_TO_F16 = 124
    BITCAST_F16_TO_I16 = 125
    BITCAST_I32_TO_F32 = 126
    BITCAST_F32_TO_I32 = 127
    BITCAST_I64_TO_F64 = 128
    BITCAST_F64_TO_I64 = 129
    F32_TO_F16 = 130
    F16_TO_F32 = 131
    DOUBLE_TO_FLOAT = 132
    DOUBLE_TO_SINT32 = 133
    DOUBLE_TO_UINT32 = 134
    RAW_BUFFER_LOAD = 139
    RAW_BUFFER_STORE = 140


class ResourceClass(IntEnum):
    UAV = 1
    CBUFFER = 2


class BufferKind(IntEnum):
    TYPED = 10
    RAW = 11
    STRUCTURED = 12


class ComponentType(IntEnum):
    I16 = 2
    I32 = 4


THREAD_COUNT_TAG = 4  # among an entry point's properties
SYNC_THREAD_GROUP = 1  # among a barrier's flags
