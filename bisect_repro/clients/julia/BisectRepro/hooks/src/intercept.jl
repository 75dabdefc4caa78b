# Runs a hook around an existing method, without changing the type of anything.
#
# Julia has no way to call a method once it is replaced. So its lowered code is first copied to a method of
# `Original{id}`, which takes the function itself as one more argument. Zygote can differentiate that as it would have
# the method.

"What to record around a call. Each has methods of `before` and `after`, which run under the guard."
abstract type Hook end

"`before(hook, call)` is given the function with its arguments. It returns what `after` needs, or nothing to skip it."
function before end

"`after(begun, result)` is given what `before` returned."
function after end

"`abandon(begun)` is called in place of `after` if the call throws."
abandon(@nospecialize(begun)) = nothing

"What the caller gets. It is the method's own result, except under a remedy."
amend(::Hook, begun, result) = result

"False for a hook that has to vanish from compiled code."
is_on(::Hook) = true

struct Original{id} end
struct Hooked{H<:Hook,id} end

function (::Hooked{H,id})(call::Vararg{Any,N}) where {H,id,N}
    is_on(H()) || return Original{id}()(call...)
    begun = guarded(before_in_main_task, H(), call)
    result = try
        Original{id}()(call...)
    catch
        guarded(abandon, begun)
        rethrow()
    end
    guarded(after, begun, result)
    return amend(H(), begun, result)
end

after(::Nothing, @nospecialize(result)) = nothing

# The order of other tasks' work changes from run to run, also where no result does.
function before_in_main_task(hook::Hook, @nospecialize(call::Tuple))
    current_task() === Base.roottask && return before(hook, call)
    return say_unseen("Models and generators were used in tasks other than the main one. That work was not recorded.")
end

const INTERCEPTED = Ref(0)

"Run `hook` around each call of `method`, from the next top-level statement on."
function intercept(method::Method, hook::Hook)
    method.module === (@__MODULE__) && return
    isdefined(method, :generator) && return  # it has no code to copy
    id = INTERCEPTED[] += 1
    types, variables = signature_of(method)
    define(pushfirst!(copy(types), Original{id}), variables, with_one_more_argument(Base.uncompressed_ir(method)), method)
    forwarding = code_that_calls(Hooked{typeof(hook),id}(), method)
    Base.JLOptions().warn_overwrite == 0 || Base.delete_method(method)
    define(types, variables, forwarding, method)
    return
end

"The methods that apply to some call of this type, such as `Tuple{Dense,Vararg}`."
function methods_for(@nospecialize(call::Type))
    matches = Base._methods_by_ftype(call, -1, Base.get_world_counter())
    return Method[match.method for match in matches]
end

function signature_of(method::Method)
    signature, variables = method.sig, Any[]
    while signature isa UnionAll
        push!(variables, signature.var)
        signature = signature.body
    end
    return collect(Any, signature.parameters), variables
end

function define(types::Vector{Any}, variables::Vector{Any}, code::Core.CodeInfo, like::Method)
    signature = Core.svec(Core.svec(types...), Core.svec(variables...), LineNumberNode(Int(like.line), like.file))
    defined = ccall(:jl_method_def, Any, (Any, Ptr{Cvoid}, Any, Any), signature, C_NULL, code, @__MODULE__)
    defined.name = like.name  # as stack traces show it
end

"The code of a method with the arguments of `like`, which passes the function and those arguments on to `target`."
function code_that_calls(@nospecialize(target), like::Method)
    arguments = Any[Symbol(:argument, position) for position in 2:like.nargs]
    like.isva && (arguments[end] = Expr(:..., arguments[end]))
    template = @eval ($(arguments...),) -> $target(var"#self#", $(arguments...))
    return Base.uncompressed_ir(only(methods_for(Tuple{typeof(template),Vararg})))
end

function with_one_more_argument(code::Core.CodeInfo)
    code.code = Any[shift_slots(statement) for statement in code.code]
    code.slotnames = Symbol[Symbol("#original#"); code.slotnames]
    code.slotflags = UInt8[0; code.slotflags]
    hasproperty(code, :nargs) && (code.nargs += 1)
    return code
end

function shift_slots(@nospecialize(node))
    node isa Core.SlotNumber && return Core.SlotNumber(node.id + 1)
    node isa Core.NewvarNode && return Core.NewvarNode(shift_slots(node.slot))
    node isa Core.ReturnNode && return Core.ReturnNode(shift_slots(node.val))
    node isa Core.GotoIfNot && return Core.GotoIfNot(shift_slots(node.cond), node.dest)
    node isa Expr && return Expr(node.head, Any[shift_slots(argument) for argument in node.args]...)
    return node
end
