"""The lines from which `drafts.py` puts together the function that checks and records one op.

What Python runs for an op is the cost of recording it, and a loop over operands with a branch for each kind runs four
times as much as these lines do. Each piece is the usual case of something that `any_op.py` or `Memory` does, and hands
any other case to them. `tests/recording/test_short_paths.py` holds both ways to the same events.

`{n}` numbers a value: an argument, an item of a list, or a result. Names such as `form{n}` hold what was learned,
and those such as `memory` are the tools of `learner.py`. Nothing of the user's ever becomes text here.
"""

FUNCTION = """
def follow(args, kwargs, frame, {names}):
    try:
{before}
    except Exception as error:
        pass_on_if_theirs(error)
        return DEPARTED
    result = {run}(*args, **kwargs)
    try:
        with lock:
            event = writer.count
            try:
{after}
            except OtherResultsError:
                end_in_full(move, {inputs}, (args, kwargs, result, frame))
    except Exception as error:
        recorder.fail(error)
    return result
"""

# Before the op runs. An error is a departure too, as when there are more values to unpack, or one has no storage.

ARGUMENTS = "[{values}] = args"
NO_KEYWORDS = "if kwargs: return DEPARTED"
KEYWORDS = """
if tuple(kwargs) != keywords: return DEPARTED
[{values}] = kwargs.values()
"""
KIND = "if type(x{n}) is not kind{n}: return DEPARTED"
ITEMS = "[{values}] = x{n}"
OPTION = "if x{n} != option{n}: return DEPARTED"
FORM = "if (x{n}.dtype, x{n}.shape, x{n}.stride(), x{n}.requires_grad) != form{n}: return DEPARTED"
NO_CUSTOM_FUNCTION = "if version(x{n}) and kernels.unseen_function(x{n}): return DEPARTED"

NOT_READ = "if (x{n}.is_cpu or x{n}.device) != device{n}: return DEPARTED"
OVERWRITTEN = "source{n} = memory.source_of(x{n})"
READ = """
storage{n} = x{n}.untyped_storage()
block{n} = blocks.get(id(storage{n}))
offset = x{n}.storage_offset() * itemsize{n}
view{n} = block{n} and block{n}.views.get((offset, layout{n}))
if not (view{n} and view{n}.spec is spec{n} and view{n}.epoch == memory.epoch and not block{n}.unwritten and {holds}):
    view{n} = memory.read(x{n}, {glance}, {settled})
    if view{n}.spec != spec{n}: return DEPARTED
    block{n} = blocks[id(storage{n})]
"""
# Why the digest that is remembered of a tensor still holds.
ONLY_OPS_WRITE_IT = "storage{n}.resizable()"
ON_THIS_STREAM = "not block{n}.is_on_another_stream(layout{n})"
DIGESTS_ALIKE = (
    "offset + size{n} <= storage{n}.nbytes()"
    " and xxh3(ADDRESS_SPACE[(start := x{n}.data_ptr()) : start + size{n}]) ^ mark{n} == view{n}.digest"
)

ANY_PLACE = """
here, link = events.situate(frame, tracked, {any_derived})
if here != situation: return DEPARTED
"""
IN_A_LAYER_OR_UPDATE = """
anchor, here = stacks.anchor
if frame is not anchor: here = events.node_at(frame)
if here is not node or recorder.scope != scope or frame.f_code.co_qualname != caller: return DEPARTED
if common_state() != state: return DEPARTED
"""
AS_DERIVED = "if ({any_derived}) is not derived: return DEPARTED"
SAME_KERNEL = "if events.kernel_settings(move.info, args) != kernel: return DEPARTED"
ON_THE_DEFAULT_STREAM = "if streams.latest_gpu is not None and streams.setting(): return DEPARTED"
SETTLE = "queue.settle()"
WHAT_WAS_READ = "digests, sources = ({digests}), ({sources})"

# After it has run. If its results are not those expected, it is recorded in full after all.

ONE_RESULT = """
x{n} = result
if type(result) is not kind{n}: raise OtherResultsError
"""
SEVERAL_RESULTS = """
if type(result) is not result_kind or tuple(map(type, result)) != result_kinds: raise OtherResultsError
[{values}] = result
"""
LAYOUT = "if (x{n}.dtype, x{n}.shape, x{n}.stride(), x{n}.is_cpu or x{n}.device) != key{n}: raise OtherResultsError"
MADE = """
storage{n} = x{n}.untyped_storage()
if id(storage{n}) in blocks or storage{n}.nbytes() != size{n} or not {is_there}: raise OtherResultsError
digest{n} = {digest}
if digest{n} is None: raise OtherResultsError
memory.made(storage{n}, layout{n}, digest{n}, derived, event)
"""
UPDATED = """
if block{n}.flights or block{n}.unwritten or storage{n}.nbytes() != size{n} or not {is_there}: raise OtherResultsError
digest{n} = {digest}
if digest{n} is None: raise OtherResultsError
memory.refilled(block{n}, view{n}, digest{n}, derived, event)
"""
VIEWED = """
digest{n} = memory.viewed(x{n}, layout{n}, event)
if digest{n} is None: digest{n} = as_expected(memory.produced(x{n}, derived, True), output{n}, event)
if digest{n} is None: raise OtherResultsError
"""
PRODUCED = """
digest{n} = as_expected(memory.produced(x{n}, derived, {aliasing}), output{n}, event)
if digest{n} is None: raise OtherResultsError
"""
WRITTEN = """
digest{n} = as_expected(memory.wrote(x{n}, derived), output{n}, event)
if digest{n} is None or is_part(x{n}) is not part{n}: raise OtherResultsError
"""
HAS_AN_ADDRESS = "(start := storage{n}.data_ptr())"
ON_THE_HOST = "xxh3(ADDRESS_SPACE[start : start + size{n}])"
ON_ITS_DEVICE = "digester.of(x{n}, storage{n}, layout{n}.whole, True)"
INPUTS = "[{targets}], [*digests], [*sources], {any_derived}"

EVENT = "writer.add(handle, digests + ({digests}), sources + ({sources}), {link})"
AUTOGRAD_NODE = "links.note(event, scope, node)"
ANY_AUTOGRAD_NODE = "events.note_node(event, situation)"
FINITE = "not_finite.after(move.info, args, result)"
FINITE_ARRAY = "if not is_finite(x{n}, layout{n}): not_finite.after(move.info, args, result)"
GO_ON = """
steps.advance()
if not event % 1024: recorder.commits.if_full()
"""
