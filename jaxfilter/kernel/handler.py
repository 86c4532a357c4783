"""The code that XLA calls: it finds the buffers, and shares the work out among XLA's threads."""

from llvmlite import ir

from jaxfilter.kernel.instructions import BYTE, INT, LONG, POINTER, declare

VOID = ir.VoidType()
_INTERNAL_ERROR = 13
_NOT_GENERATED = b"jaxfilter: generating a kernel failed or was interrupted.\0"


class _Struct:
    def __init__(self, **fields: ir.Type) -> None:
        self.names, self.type = [*fields], ir.LiteralStructType(fields.values())

    def allocate(self, builder: ir.IRBuilder) -> ir.Value:
        space = builder.alloca(self.type)
        space.type = POINTER  # like every other pointer here, it has no type of its own
        return space

    def address(self, builder: ir.IRBuilder, pointer: ir.Value, name: str) -> ir.Value:
        path = [INT(0), INT(self.names.index(name))]
        return builder.gep(pointer, path, source_etype=self.type)

    def get(self, builder: ir.IRBuilder, pointer: ir.Value, name: str) -> ir.Value:
        kind = self.type.elements[self.names.index(name)]
        return builder.load(self.address(builder, pointer, name), typ=kind)

    def set(self, builder: ir.IRBuilder, pointer: ir.Value, **values: ir.Value) -> None:
        for name, value in values.items():
            builder.store(value, self.address(builder, pointer, name))


# The beginnings of the structures in XLA's ffi/api/c_api.h, which only ever grow at the end.
_HEAD = {"size": LONG, "extension": POINTER}
_VERSION = _Struct(**_HEAD, major=INT, minor=INT)
_METADATA = _Struct(size=LONG, version=_VERSION.type)
_EXTENSION = _Struct(size=LONG, kind=INT, following=POINTER, metadata=POINTER)
_BUFFER = _Struct(**_HEAD, dtype=INT, data=POINTER)
_BUFFERS = _Struct(**_HEAD, count=LONG, kinds=POINTER, items=POINTER)
_CALL = _Struct(
    **_HEAD, api=POINTER, context=POINTER, stage=INT, args=_BUFFERS.type, results=_BUFFERS.type
)
_API = _Struct(
    **_HEAD,
    version=_VERSION.type,
    internal=POINTER,
    create_error=POINTER,
    read_error=POINTER,
    destroy_error=POINTER,
    others=ir.ArrayType(POINTER, 8),
    schedule=POINTER,
)
_SCHEDULE = _Struct(**_HEAD, context=POINTER, task=POINTER, data=POINTER)
_CREATE_ERROR = _Struct(**_HEAD, message=POINTER, code=INT)
_DESTROY_ERROR = _Struct(**_HEAD, error=POINTER)
# What the threads of one call share. It is followed by a pointer to each buffer.
_JOB = _Struct(taken=LONG, done=LONG, holders=LONG, started=LONG, groups=LONG, buffers=POINTER)


def define_stand_in(module: ir.Module, generate: int) -> None:
    """A handler that passes each call on to `target`, which the function at `generate` sets."""
    target = ir.GlobalVariable(module, POINTER, "target")
    target.initializer = null = POINTER(None)
    target.type = POINTER
    builder = _begin_handler(module)
    (call,), space = builder.function.args, _CREATE_ERROR.allocate(builder)
    message = builder.alloca(text := ir.ArrayType(BYTE, len(_NOT_GENERATED)))

    def is_missing() -> ir.Value:
        return builder.icmp_unsigned(
            "==", builder.load_atomic(target, "acquire", 8, typ=POINTER), null
        )

    with builder.if_then(is_missing()):
        builder.call(builder.inttoptr(LONG(generate), ir.FunctionType(VOID, []).as_pointer()), [])
    with builder.if_then(is_missing()):
        builder.store(text(bytearray(_NOT_GENERATED)), message)
        fields = {"message": message, "code": INT(_INTERNAL_ERROR)}
        builder.ret(_ask(builder, "create_error", _CREATE_ERROR, space, POINTER, **fields))
    builder.ret(builder.call(builder.load(target, typ=builder.function.type), [call]))


def define(module: ir.Module, name: str, result: ir.Type, *arguments: ir.Type) -> ir.IRBuilder:
    function = declare(module, name, result, *arguments)
    # Each table for unwinding would slow every C++ exception in the process.
    function.attributes.add("nounwind")
    return ir.IRBuilder(function.append_basic_block())


def item(builder: ir.IRBuilder, array: ir.Value, index: int, kind: ir.Type) -> ir.Value:
    return builder.load(builder.gep(array, [LONG(index)], source_etype=kind), typ=kind)


def _count_up(builder: ir.IRBuilder, job: ir.Value, name: str, change: int = 1) -> ir.Value:
    """Returns the earlier count."""
    return builder.atomic_rmw("add", _JOB.address(builder, job, name), LONG(change), "acq_rel")


def _define_worker(group: ir.Function) -> tuple[ir.Function, ir.Function]:
    """One function takes groups until none is left, and the other lets go of the job."""
    builder = define(group.module, "work", VOID, POINTER)
    work, (job,) = builder.function, builder.function.args
    worker, take = _count_up(builder, job, "started"), builder.append_basic_block()
    builder.branch(take)
    builder.position_at_end(take)
    taken = _count_up(builder, job, "taken")
    with builder.if_then(builder.icmp_signed("<", taken, _JOB.get(builder, job, "groups"))):
        builder.call(group, [_JOB.address(builder, job, "buffers"), taken, worker])
        _count_up(builder, job, "done")
        builder.branch(take)
    builder.ret_void()

    builder = define(group.module, "release", VOID, POINTER)
    (job,) = builder.function.args
    with builder.if_then(
        builder.icmp_signed("==", _count_up(builder, job, "holders", -1), LONG(1))
    ):
        builder.call(declare(group.module, "free", VOID, POINTER), [job])
    builder.ret_void()
    return work, builder.function


def define_handler(group: ir.Function, inputs: int, count: int) -> None:
    """For `group(buffers, group, worker)`, with `count` buffers besides the sizes and the tape.

    The caller works too, and waits only for groups that have begun, however busy the pool.
    """
    work, release = functions = _define_worker(group)
    module = group.module
    helper = define(module, "help", VOID, POINTER)
    for function in functions:
        helper.call(function, helper.function.args)
    helper.ret_void()

    builder = _begin_handler(module)
    (call,), null = builder.function.args, POINTER(None)
    data = []
    for side, length in ("args", inputs + 1), ("results", count - inputs + 1):
        items = _BUFFERS.get(builder, _CALL.address(builder, call, side), "items")
        data += [
            _BUFFER.get(builder, item(builder, items, i, POINTER), "data") for i in range(length)
        ]
    allocate = declare(module, "calloc", POINTER, LONG, LONG)
    job = builder.call(allocate, [LONG(len(_JOB.names) + len(data)), LONG(8)])
    for i, pointer in enumerate(data):
        place = builder.gep(_JOB.address(builder, job, "buffers"), [LONG(i)], source_etype=POINTER)
        builder.store(pointer, place)
    workers, groups = (builder.zext(item(builder, data[0], i, INT), LONG) for i in range(2))
    _JOB.set(builder, job, holders=workers, groups=groups)

    _hire(builder, call, job, workers, helper.function, release)
    builder.call(work, [job])
    wait = builder.append_basic_block()
    builder.branch(wait)
    builder.position_at_end(wait)
    done = builder.load_atomic(_JOB.address(builder, job, "done"), "acquire", 8, typ=LONG)
    with builder.if_then(builder.icmp_signed("<", done, groups)):
        builder.branch(wait)
    builder.call(release, [job])
    builder.ret(null)


def _begin_handler(module: ir.Module) -> ir.IRBuilder:
    """It answers XLA's question about the version, and is left at the start of a real call."""
    builder, null = define(module, "handler", POINTER, POINTER), POINTER(None)
    extension = _CALL.get(builder, builder.function.args[0], "extension")
    with builder.if_then(builder.icmp_unsigned("!=", extension, null)):
        metadata = _EXTENSION.get(builder, extension, "metadata")
        version = _METADATA.address(builder, metadata, "version")
        _VERSION.set(builder, version, major=INT(0), minor=INT(1))
        builder.ret(null)
    return builder


def _ask(
    builder: ir.IRBuilder,
    name: str,
    struct: _Struct,
    space: ir.Value,
    result: ir.Type,
    **fields: ir.Value,
) -> ir.Value:
    """Call a function of XLA's from a handler."""
    api = _CALL.get(builder, builder.function.args[0], "api")
    struct.set(builder, space, size=LONG(8 * len(struct.names)), extension=POINTER(None), **fields)
    kind = ir.FunctionType(result, [space.type]).as_pointer()
    return builder.call(builder.load(_API.address(builder, api, name), typ=kind), [space])


def _hire(
    builder: ir.IRBuilder,
    call: ir.Value,
    job: ir.Value,
    workers: ir.Value,
    task: ir.Function,
    release: ir.Function,
) -> None:
    """Ask XLA's pool for the other workers. Any that it refuses leave their share to the rest."""
    null = POINTER(None)
    request, disposal = _SCHEDULE.allocate(builder), _DESTROY_ERROR.allocate(builder)

    before, test = builder.block, builder.append_basic_block()
    builder.branch(test)
    builder.position_at_end(test)
    hired = builder.phi(LONG)
    hired.add_incoming(LONG(1), before)
    with builder.if_then(builder.icmp_signed("<", hired, workers)):
        context = _CALL.get(builder, call, "context")
        fields = {"context": context, "task": task, "data": job}
        error = _ask(builder, "schedule", _SCHEDULE, request, POINTER, **fields)
        with builder.if_then(builder.icmp_unsigned("!=", error, null)):
            _ask(builder, "destroy_error", _DESTROY_ERROR, disposal, VOID, error=error)
            builder.call(release, [job])
        hired.add_incoming(builder.add(hired, LONG(1)), builder.block)
        builder.branch(test)
