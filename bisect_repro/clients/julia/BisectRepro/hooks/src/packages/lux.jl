# Lux: `output, state = layer(input, parameters, state)`.

struct LuxLayer <: LayerHook end

call_type(::LuxLayer, @nospecialize(type)) = Tuple{type,Any,Any,Any}
inputs_of(::LuxLayer, @nospecialize(arguments::Tuple)) = (arguments[2],)
output_of(::LuxLayer, @nospecialize(result)) = result isa Tuple ? first(result) : result

"As in the tree of parameters, which has no level for a container's field."
layer_path(::LuxLayer, path::String) = replace(path, r"\blayers\." => "")

function state_at(::LuxLayer, call::Call)
    _, _, parameters, state = call.arguments
    path = call.scope.layer
    isempty(path) && (MODELS.labels[typeof(parameters)] = call.scope.model)  # an update is given only these
    kept = nodes(state, path)
    # A recurrent layer's carry is `nothing` before its first call.
    cleared = Tensor[Tensor(node.path, Float32[], "buffer") for node in kept if node.value === nothing]
    return [state_tensors([nodes(parameters, path; sorted = true); kept]); cleared]
end

function own_mode(::LuxLayer, @nospecialize(arguments::Tuple))
    state = arguments[4]
    training = state isa NamedTuple ? get(state, :training, nothing) : nothing
    return training isa Val ? training === Val(true) : nothing
end

amend(::LuxLayer, call, result) = is_undoing() && is_undone(call) ? (first(result), call.arguments[4]) : result

function hook_lux(Lux::Module)
    layers = filter(type -> type <: Lux.LuxCore.AbstractLuxLayer, types_in(Lux))
    foreach(type -> hook_layer_type(type, LuxLayer()), layers)
    hook_function(Lux.LuxCore, :setup, LuxSetup())
end

struct LuxSetup <: Hook end

function before(::LuxSetup, @nospecialize(arguments::Tuple))
    model = last(arguments)
    remember_root(model)
    for (; value) in nodes(model)
        is_lux_layer(typeof(value)) && hook_layer_type(typeof(value), LuxLayer())
    end
end

is_lux_layer(@nospecialize(type)) = type !== Any && (nameof(type) === :AbstractLuxLayer || is_lux_layer(supertype(type)))
