"""The operations of the graph. Each comment gives a node's sources, then its `arg`.

The records are in `records.py`, and the other facts of each op in `opinfo.py`.
"""

import enum
from enum import auto


class Ops(enum.IntEnum):
    # Scalars, at every level.
    CONST = auto()  # ; the value
    VAR = auto()  # ; Symbol. An integer that is known only when the program runs
    BIND = auto()  # VAR; its value
    AFFINE = auto()  # *terms; AffineArg. The normal form of index arithmetic
    FACTOR = auto()  # a sum of dense sizes. The same, as one term that products do not multiply out

    # Elementwise, at every level. Sources have one shape, or are scalars.
    # Tests take those from NEG to ERF to be the unary ones.
    NEG = auto()
    ABS = auto()
    FLOOR = auto()
    ROUND = auto()  # to the nearest even
    SQRT = auto()
    EXP = auto()
    EXP2 = auto()
    LOG = auto()
    LOG2 = auto()
    SIN = auto()
    COS = auto()
    TANH = auto()
    ATAN = auto()
    ERF = auto()
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    FLOORDIV = auto()
    MOD = auto()  # with the sign of the divisor
    TRUNCDIV = auto()  # integers, with a divisor that is safe; kernels only
    REM = auto()  # with the sign of the dividend
    POW = auto()
    MAX = auto()  # NaN wins
    MIN = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHL = auto()
    SHR = auto()
    CMPLT = auto()
    CMPLE = auto()
    CMPEQ = auto()
    CMPNE = auto()
    THREEFRY = auto()  # counter, key. 32 random bits
    WHERE = auto()
    FMA = auto()  # a * b + c, rounded once or twice
    DOT2 = auto()  # a, b, c. c plus both products of a's and b's bfloat16 halves; kernels only
    CAST = auto()
    BITCAST = auto()
    # index, size. The index; outside [0, size) the kernel reports an error. If the index is a flag
    # about a matrix, the arg says what is wrong with that.
    CHECK = auto()

    # Tensors that come from nothing.
    BUFFER = auto()  # ; Stored. One value, for ever
    EMPTY = auto()  # ; shape
    IOTA = auto()  # ; length

    # Movement.
    RESHAPE = auto()  # x; shape
    EXPAND = auto()  # x; shape. From axes of size 1, or from a scalar
    PERMUTE = auto()  # x; order
    FLIP = auto()  # x; axes
    PAD = auto()  # x; SliceArg. The rest is zero
    SHRINK = auto()  # x; SliceArg
    WINDOW = auto()  # x; Windows. Each axis now counts windows, and their insides come last
    FOLD = auto()  # x; FoldArg. The adjoint of WINDOW: overlapping elements add up
    CAT = auto()  # *parts; axis
    UPDATE = auto()  # base, value; UpdateArg. base with a slice replaced

    # Work that is not elementwise.
    REDUCE = auto()  # x; ReduceArg. The axes stay, with size 1
    DOT = auto()  # a, b; Labels. The products are summed in the node's dtype
    GATHER = auto()  # x, index; axis. The index has the result's shape
    SCAN = auto()  # x, factor?; ScanArg. With FMA, each result is the last times factor plus x
    # With another op, a factor is a bool, and the scan starts again where that is false.
    SORT = auto()  # integers; axis. The positions that would sort them, stably
    # With a constant as a second source, only so many of the first positions are defined.
    # The scheduler merges sorted runs with two more sources: what to give for each, and the length.
    SCATTER = auto()  # base, index, value; ScatterArg
    UNPACK = auto()  # bytes; UnpackArg. A quantized weight. In a kernel: its tile, row and column
    COMPOSITE = auto()  # *operands; CompositeArg. A function that has not been called yet
    CUSTOM_KERNEL = auto()  # *arguments; CustomKernel
    EXCHANGE = auto()  # *parts; Exchange. Bytes move between devices
    COPY = auto()  # *sources; Copies. Boxes move within each device. Made by the scheduler
    ATTENTION = auto()  # *operands; Attention. Made by the scheduler, from a CALL
    LOOP = auto()  # COUNTER, *carries, *their next values, *outputs; LoopArg
    RESULT = auto()  # one of the last five; ResultArg

    # Inside a LOOP, where a node has another value in each iteration.
    COUNTER = auto()  # ; CounterArg. The position along the stacks, an index
    CARRY = auto()  # its first value, COUNTER; CarryArg
    SLICE = auto()  # stack, COUNTER. The stack at that position of its first axis

    # The value of the first source, with something that a pass should know.
    LEAF = auto()  # x; the tensor's token. Gradients are collected here
    UNMARKED = auto()  # x; the tensor's token. A leaf that asks for no gradient
    DETACH = auto()
    CALL = auto()  # body, *operands; Callee. The body is the graph from the operands up to it
    DELAY = auto()  # x, *triggers; whether x is a weight. A copy, made once they are computed
    CONTIGUOUS = auto()  # The value is stored
    ANYWHERE = auto()  # x. Has no device: it is copied to wherever it is used
    RESHARD = auto()  # x; Sharding
    PART = auto()  # x; PartArg. What one of the devices holds of x

    # Per-device programs.
    MULTI = auto()  # *one part per group of devices; MultiArg
    PARAM = auto()  # ; ParamArg. The part of an input on each device of the mesh
    ON = auto()  # x; mesh. A value that had no device is computed on these

    # Inside kernels, where a shape is () or the lanes of a vector.
    POINTER = auto()  # ; PointerArg
    VIEW = auto()  # POINTER, offset; ViewArg
    RANGE = auto()  # extent; RangeArg
    LOAD = auto()  # POINTER, index, gate?; shape. Zero where the gate is false
    STORE = auto()  # POINTER, index, value, gate?
    PREFETCH = auto()  # POINTER, index; whether it will be written. A hint: any index is safe
    BARRIER = auto()  # item, *effects; whether it orders buffers too. A work-group meets here
    ACCUMULATE = auto()  # value, factor?; op or SORT. Over the kernel's columns
    SHUFFLE = auto()  # a, b; for each lane, its position in a followed by b
    STACK = auto()  # *scalars
    LANE = auto()  # vector; position
    AFTER = auto()  # POINTER, *effects. The memory, once the effects have happened
    END = auto()  # effect, RANGE. The loop, run to its end
    GROUP = auto()  # *effects
    SINK = auto()  # *roots
    DOT4 = auto()  # sums, *(a, b); DotInstruction. Adds the products of a's and b's four bytes

    # Inside kernels for GPUs whose target has them.
    EXP2_FAST = auto()  # x. 2 ** x within two last places; subnormal results are zero
    BUTTERFLY = auto()  # 32 bits, *effects; bits. That of the item whose number differs in those
    ASYNC_COPY = auto()  # shared POINTER, index, POINTER, index, count; elements. Zeros after count
    LOAD_MATRICES = auto()  # shared POINTER, index; whether transposed. A warp's four of 8 x 8
    MATRIX = auto()  # shared POINTER, index; SharedLayout. Names an operand of an MMA
    MMA = auto()  # a, b, c; DotInstruction. This item's part of c + a @ b
    PINNED = auto()  # registers, *effects. They are not touched between the effects and here
    FENCE = auto()  # item, *effects; FenceArg

    def __repr__(self) -> str:
        return f"Ops.{self.name}"


class AxisType(enum.Enum):
    """What a loop promises about its iterations."""

    LOOP = auto()  # they run in order
    REDUCE = auto()  # they run in order and build up one value
    UPCAST = auto()  # they run in order and are worth unrolling
    GLOBAL = auto()  # they are independent, so threads may share them


class Fence(enum.Enum):
    """Orders what a GPU does in the background: copies to shared memory, and products from it."""

    COMMIT_COPIES = auto()  # those since the last commit are a group
    AWAIT_COPIES = auto()
    PUBLISH = auto()  # products may read what this item has written, after the next barrier
    BEGIN_PRODUCTS = auto()  # their registers are ready
    COMMIT_PRODUCTS = auto()
    AWAIT_PRODUCTS = auto()
