# Flux: `layer(inputs...)`, with the weights and the state inside the layer.

struct FluxLayer <: LayerHook end

call_type(::FluxLayer, @nospecialize(type)) = Tuple{type,Vararg}
inputs_of(::FluxLayer, @nospecialize(arguments::Tuple)) = Base.tail(arguments)
output_of(::FluxLayer, @nospecialize(result)) = result
layer_path(::FluxLayer, path::String) = path
state_at(::FluxLayer, call::Call) = state_tensors(nodes(call.arguments[1], call.scope.layer; sorted = true))

"What `testmode!` or `trainmode!` has set, if anything."
function own_mode(::FluxLayer, @nospecialize(arguments::Tuple))
    active = hasfield(typeof(arguments[1]), :active) ? getfield(arguments[1], :active) : nothing
    return active isa Bool ? active : nothing
end

function hook_flux(Flux::Module)
    foreach(type -> hook_layer_type(type, FluxLayer()), types_in(Flux))
    if isdefined(Flux, :Optimise)
        hook_function(Flux.Optimise, :update!, ImplicitUpdate(), Flux.Optimise.AbstractOptimiser, Flux.Zygote.Params, Any)
    end
end

# Flux also has the older `update!(optimiser, params, grads)`. Both the optimiser and `grads` are keyed by the arrays.

struct ImplicitUpdate <: UpdateHook end

"The label of the model that has these parameters, and the parameters by their paths in it."
function name_parameters(@nospecialize(parameters))
    places = IdDict{Any,Tuple{String,String}}()
    for label in sort!(collect(keys(MODELS.called))), node in nodes(MODELS.called[label]; sorted = true)
        node.is_trained && get!(places, node.value, (label, node.path))
    end
    labels = unique(String[places[array][1] for array in parameters if haskey(places, array)])
    named = Dict{String,Any}()
    for (position, array) in enumerate(parameters)
        label, path = get(places, array, ("", "parameter $position"))
        named[length(labels) == 1 ? path : join_path(label, path)] = array
    end
    return length(labels) == 1 ? only(labels) : "Params", named
end

function read_update(::ImplicitUpdate, @nospecialize(arguments::Tuple))
    _, optimiser, parameters, grads = arguments
    model, named = name_parameters(parameters)
    stores = Any[node.value for node in nodes(optimiser) if node.value isa IdDict]
    gradients = Dict{String,Any}(name => grads[array] for (name, array) in named)
    state = Dict{String,Any}(name => Any[get(store, array, nothing) for store in stores] for (name, array) in named)
    return (; model, gradients, state, settings = rule_settings(Any[optimiser]))
end

updated_weights(::ImplicitUpdate, @nospecialize(arguments::Tuple), @nospecialize(_)) = name_parameters(arguments[3])
