# The calls of models and of their layers, and the gradients of their outputs.

"A hook on the call of a layer. Each framework's file says where it keeps a call's inputs and state."
abstract type LayerHook <: Hook end

"A layer's call that has begun."
struct Call
    hook::LayerHook
    arguments::Tuple  # the layer, and what it was given
    scope::Scope
    stack::Int
    is_outermost::Bool
    is_recorded::Bool
    options::Fields  # as they were when it began
    parts::Vector{Node}  # the layers in it, those called last at the end
end

const CALLS = Call[]  # those under way, innermost last
const DIFFERENTIATING = Ref(0)  # how many forward passes for a gradient are under way

function before(hook::LayerHook, @nospecialize(arguments::Tuple))
    layer = arguments[1]
    isempty(CALLS) && return begin_model_call(hook, arguments)
    outer = last(CALLS)
    (outer.is_recorded && !FEED.whole_models_only) || return nothing
    outer.arguments[1] === layer && return nothing  # one of its methods calls another
    poll_generators(outer.stack)
    return begin_call(hook, arguments, outer.scope.model, next_path(outer, layer), outer.stack)
end

function begin_model_call(hook::LayerHook, @nospecialize(arguments::Tuple))
    layer, stack = arguments[1], stack_here()
    root, path = root_of(layer)
    label = label_of(root)
    MODELS.called[label] = root
    save_or_put_back(root, stack)
    poll_generators(stack)
    note_blas_threads()
    call = begin_call(hook, arguments, label, layer_path(hook, path), stack)
    call.is_recorded || return call
    state = state_at(hook, call)
    # A struct of the user's may keep state beside the layer, and its own call may not be hooked.
    root === layer || append!(state, state_tensors(nodes(root; stop = is_layer, sorted = true)))
    isempty(state) || send_event("state", "model state", stack, state)
    inputs = input_tensors(call)
    isempty(inputs) || send_event("input", "model input", stack, inputs)
    return call
end

function begin_call(hook::LayerHook, @nospecialize(arguments::Tuple), model::String, path::String, stack::Int)
    inside = nodes(arguments[1]; stop = is_layer)[2:end]
    is_training = something(own_mode(hook, arguments), DIFFERENTIATING[] > 0)
    scope = Scope("forward", model, path, is_training ? "train" : "eval")
    parts = filter(node -> is_layer(node.value), inside)
    call = Call(hook, arguments, scope, stack, isempty(CALLS), is_wanted(), options(inside), parts)
    enter(scope)
    return last(push!(CALLS, call))
end

"The path of a layer that `outer` calls. Equal layers with no arrays cannot be told apart, so they take turns."
function next_path(outer::Call, @nospecialize(layer))
    for (position, part) in enumerate(outer.parts)
        part.value === layer || continue
        push!(outer.parts, popat!(outer.parts, position))
        return join_path(outer.scope.layer, layer_path(outer.hook, part.path))
    end
    return join_path(outer.scope.layer, type_name(layer))  # as for one inside a closure
end

function input_tensors(call::Call)
    found = Tensor[]
    for (position, input) in enumerate(inputs_of(call.hook, call.arguments))
        append!(found, tensors(input, "input.$(position - 1)"))
    end
    return found
end

function after(call::Call, @nospecialize(result))
    if call.is_recorded
        enter(call.scope)
        poll_generators(call.stack)
        outputs = tensors(output_of(call.hook, result), "output")
        inputs = input_tensors(call)
        send_event("layer", type_name(call.arguments[1]), call.stack, outputs; inputs, arguments = call.options)
    end
    abandon(call)
    call.is_outermost || return
    isempty(call.scope.layer) && put_back()
    FEED.steps_recorded += !FEED.has_optimizer
    end_step("call")
end

"Close a call, and any inside it that an error left open."
function abandon(call::Call)
    position = findlast(other -> other === call, CALLS)
    position === nothing || close_calls(position - 1)
end

function close_calls(remaining::Int)
    resize!(CALLS, min(remaining, length(CALLS)))
    enter(isempty(CALLS) ? Scope() : last(CALLS).scope)
end

"Record the gradient of a call's result."
function look_at_gradient(call::Call, @nospecialize(gradient))
    (call.is_recorded && !FEED.whole_models_only && current_task() === Base.roottask) || return
    outputs = tensors(output_of(call.hook, gradient), "output")
    isempty(outputs) && return
    outer = FEED.scope
    enter(Scope("backward", call.scope.model, call.scope.layer, call.scope.mode))
    send_event("gradient", type_name(call.arguments[1]), call.stack, outputs)
    enter(outer)
end

look_at_gradient(@nospecialize(begun), @nospecialize(gradient)) = nothing

"Hook the calls of a type, if it has any."
function hook_layer_type(@nospecialize(type::Type), hook::LayerHook)
    name = Base.unwrap_unionall(type).name
    haskey(MODELS.layer_types, name) && return
    calls = methods_for(call_type(hook, name.wrapper))
    isempty(calls) && return
    foreach(method -> intercept(method, hook), calls)
    MODELS.layer_types[name] = Base.get_world_counter()
end
