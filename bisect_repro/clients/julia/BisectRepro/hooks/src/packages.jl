# All that the hooks know about other packages. Each is hooked as it is loaded.

const LOADED = Base.IdSet{Module}()

function hook_new_packages()
    for package in Base.loaded_modules_array()
        package in LOADED && continue
        push!(LOADED, package)
        note_version(package)
        hook = get(PACKAGES, nameof(package), nothing)
        hook === nothing || Base.invokelatest(hook, package)
    end
end

function note_version(package::Module)
    source = pathof(package)
    (source === nothing || package === (@__MODULE__) || startswith(source, dirname(Sys.STDLIB))) && return
    is_extension = basename(dirname(source)) != "src"
    version = is_extension ? nothing : pkgversion(package)
    version === nothing || send_facts(Pair{String,Any}[string(nameof(package)) => string(version)])
end

"Hook those methods of a function that its own package defines."
function hook_function(package::Module, name::Symbol, hook::Hook, arguments::Type...)
    found = methods_for(Tuple{typeof(getproperty(package, name)),arguments...,Vararg})
    own = filter(method -> method.module === package && method.sig <: Tuple{Any,arguments...,Vararg}, found)
    isempty(own) && say_unseen("This release's $(nameof(package)).$name is not known, so its calls were not recorded.")
    foreach(method -> intercept(method, hook), own)
end

types_in(package::Module) = Type[value for value in values_in(package) if value isa Union{DataType,UnionAll} && is_own(value, package)]

function values_in(package::Module)
    is_current(name) = isdefined(package, name) && !Base.isdeprecated(package, name)
    return Any[getglobal(package, name) for name in names(package; all = true) if is_current(name)]
end

function is_own(@nospecialize(type), package::Module)
    body = Base.unwrap_unionall(type)
    return body isa DataType && parentmodule(body) === package && isstructtype(body) && !(type <: Function)
end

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

# Optimisers: `state = setup(rule, model)`, then `state, model = update!(state, model, gradient)`. Flux and Lux use both.

struct OptimiserSetup <: Hook end
struct TreeUpdate <: UpdateHook end

function hook_optimisers(Optimisers::Module)
    MODELS.trainable = Optimisers.trainable
    hook_function(Optimisers, :setup, OptimiserSetup())
    hook_function(Optimisers, :update!, TreeUpdate())
end

"Here the user's own types of layer come to light. A callable with no arrays may be a scalar function, and is left."
function before(::OptimiserSetup, @nospecialize(arguments::Tuple))
    model = arguments[3]
    optimizer_found()
    remember_root(model)
    for (; value) in nodes(model)
        (is_leaf(value) || is_layer(value) || is_lux_layer(typeof(value))) && continue
        isempty(arrays_in(value)) || hook_layer_type(typeof(value), FluxLayer())
    end
end

is_optimiser_leaf(@nospecialize(value)) = nameof(typeof(value)) === :Leaf

function read_update(::TreeUpdate, @nospecialize(arguments::Tuple))
    _, tree, model, gradients = arguments
    leaves = filter(node -> is_optimiser_leaf(node.value), nodes(tree; stop = is_optimiser_leaf))
    state = Dict{String,Any}(leaf.path => leaf.value.state for leaf in leaves)
    settings = rule_settings(Any[leaf.value.rule for leaf in leaves])
    frozen = String[leaf.path for leaf in leaves if leaf.value.frozen]
    push!(settings, "frozen" => join(frozen, ", "))
    return (; model = label_of(model), gradients, state, settings)
end

function updated_weights(::TreeUpdate, @nospecialize(arguments::Tuple), @nospecialize(result))
    given, returned = arguments[3], result[2]
    # The result has copies of the mutable layers, and most scripts drop it and go on with the model that they gave.
    model = all(Base.splat(===), zip(arrays_in(given), arrays_in(returned))) ? given : returned
    remember_root(model)
    return label_of(given), model
end

"The hyperparameters of each distinct rule."
function rule_settings(rules::Vector{Any})
    settings = Fields()
    for (number, rule) in enumerate(unique(objectid, rules))
        inside = nodes(rule; stop = value -> value isa AbstractDict)
        names = String[type_name(node.value) for node in inside if isstructtype(typeof(node.value)) && is_rule(node.value)]
        group = number == 1 ? "" : "group $(number - 1)"
        for (name, value) in Pair{String,Any}["optimizer" => join(names, ", "); options(inside)]
            push!(settings, join_path(group, name) => value)
        end
    end
    return settings
end

is_rule(@nospecialize(value)) = nameof(supertype(typeof(value))) in (:AbstractRule, :AbstractOptimiser)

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

# Zygote: every gradient goes through `pullback`, and it differentiates each call with `_pullback`.

function hook_zygote(Zygote::Module)
    @eval begin
        # Zygote cannot differentiate the `catch` in a hooked call. The hook on `pullback` cleans up after an error.
        function $Zygote._pullback(context::$Zygote.AContext, ::Hooked{H,id}, call::Vararg{Any,N}) where {H,id,N}
            is_on(H()) || return $Zygote._pullback(context, Original{id}(), call...)
            begun = guarded(before_in_main_task, H(), call)
            result, back = $Zygote._pullback(context, Original{id}(), call...)
            guarded(after, begun, result)
            return result, Tapped(begun, back)
        end

        function (tapped::Tapped)(lazy)
            gradient = $Zygote.unthunk_tangent(lazy)
            guarded(look_at_gradient, tapped.begun, gradient)
            return tapped.back(gradient)
        end

        # In a gradient of a gradient, Zygote meets the two methods above.
        $Zygote._pullback(::$Zygote.AContext, ::typeof(guarded), arguments...) = guarded(arguments...), Returns(nothing)
    end
    hook_function(Zygote, :pullback, ForwardPass(), Any, Zygote.AContext)
    hook_function(Zygote, :pullback, ForwardPass(), Any, Zygote.Params)
end

"A pullback that records the gradient that it is given."
struct Tapped{B}
    begun::Any
    back::B
end

# Enzyme, Mooncake and Reactant compile the whole of a model's code, and would try to compile the hooks with it.

function turn_off(package::Module, hooks::Type, what::String)
    say_unseen("$(nameof(package)) is loaded, so $what were not recorded.")
    hooks in TURNED_OFF && return
    push!(TURNED_OFF, hooks)
    @eval is_on(::$hooks) = false
end

const TURNED_OFF = Type[]

turn_layers_off(package::Module) = turn_off(package, LayerHook, "model calls and layers")
turn_updates_off(package::Module) = turn_off(package, UpdateHook, "updates")

note_gpu(package::Module) = say_unseen("$(nameof(package))'s own generators and settings were not recorded.")

# The client records by itself once the script calls `start`.

struct ClientStart <: Hook end

# In whichever task it does so.
function before_in_main_task(::ClientStart, @nospecialize(_::Tuple))
    close_feed("withdrawn")
    return nothing
end

const PACKAGES = Dict{Symbol,Function}(
    :Flux => hook_flux,
    :Lux => hook_lux,
    :Optimisers => hook_optimisers,
    :Zygote => hook_zygote,
    :Enzyme => turn_layers_off,
    :Mooncake => turn_layers_off,
    :Reactant => turn_updates_off,  # it loads Enzyme
    :CUDA => note_gpu,
    :AMDGPU => note_gpu,
    :Metal => note_gpu,
    :BisectRepro => client -> hook_function(client, :open_stream, ClientStart()),
)
