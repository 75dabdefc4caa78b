# Looks inside a model: its layers, its arrays and its options, each under its dotted path.

Base.@kwdef mutable struct Models
    const labels::IdDict{Any,String} = IdDict()  # by type, since an update may give a model new arrays
    const roots::Vector{Any} = []  # the latest model of each type that was set up for training
    const called::Dict{String,Any} = Dict()  # the latest of each label
    const layer_types::IdDict{Any,UInt} = IdDict()  # by the name of each, the world age from which its calls are hooked
    trainable::Any = nothing  # gives those children of a node that an optimiser updates
end

const MODELS = Models()

"A value inside a model."
struct Node
    path::String
    value::Any
    is_trained::Bool
end

is_leaf(@nospecialize(value)) = value isa Union{Number,Opaque,AbstractSet} || holds_numbers(value)
type_name(@nospecialize(value)) = string(nameof(typeof(value)))

"Whether the running code's calls of this value are hooked. A function that was running already misses a new hook."
function is_layer(@nospecialize(value))
    return get(MODELS.layer_types, typeof(value).name, typemax(UInt)) <= ccall(:jl_get_tls_world_age, UInt, ())
end

"""
`tree` and all that is in it, outermost first. It does not go into the inner values for which `stop` is true.

With `sorted`, each node says whether an optimiser updates it.
"""
function nodes(@nospecialize(tree), path::String = ""; stop = Returns(false), sorted::Bool = false)
    return add_nodes!(Node[], Node(path, tree, sorted), Any[], stop)
end

function add_nodes!(found::Vector{Node}, node::Node, ancestors::Vector{Any}, @nospecialize(stop))
    value = node.value
    ismutable(value) && is_among(value, ancestors) && return found
    push!(found, node)
    (is_leaf(value) || (!isempty(ancestors) && stop(value)::Bool)) && return found
    trained = node.is_trained ? trained_children(value) : nothing
    push!(ancestors, value)
    for (key, child) in parts_of(value)::Fields
        is_trained = node.is_trained && (trained === nothing || is_among(child, trained))
        add_nodes!(found, Node(join_path(node.path, key), child, is_trained), ancestors, stop)
    end
    pop!(ancestors)
    return found
end

function parts_of(@nospecialize(value))
    # Zygote keeps the gradient of a mutable layer in one.
    value isa Base.RefValue && return isassigned(value) ? Pair{String,Any}["" => value[]] : Fields()
    # Other keys may print as addresses, or come in an order that depends on them.
    value isa AbstractDict && !all(is_plain_key, keys(value)) && return Fields()
    return children(value)
end

is_plain_key(@nospecialize(key)) = key isa Union{AbstractString,AbstractChar,Symbol,Number}

"Nothing stands for all."
function trained_children(@nospecialize(value))
    (MODELS.trainable === nothing || value isa Union{Tuple,NamedTuple,AbstractArray,AbstractDict}) && return nothing
    return Any[child for (_, child) in children(MODELS.trainable(value))::Fields]
end

function is_among(@nospecialize(value), others::Vector{Any})
    for other in others
        other === value && return true
    end
    return false
end

"The arrays and numbers in a tree."
function tensors(@nospecialize(tree), path::String, holds::String = "")
    return Tensor[Tensor(node.path, node.value, holds) for node in nodes(tree, path) if is_numeric(node.value)]
end

is_numeric(@nospecialize(value)) = value isa Number || holds_numbers(value)

arrays_in(@nospecialize(tree)) = Any[node.value for node in nodes(tree) if holds_numbers(node.value)]

"A model's arrays as parameters and buffers, with the generators that are passed around as values, as in Lux."
function state_tensors(found::Vector{Node})
    state = Tensor[]
    for (; path, value, is_trained) in found
        if holds_numbers(value)
            push!(state, Tensor(path, value, is_trained && !(eltype(value) <: Integer) ? "parameter" : "buffer"))
        elseif value isa AbstractRNG && !is_watched(value) && applicable(copy, value)
            push!(state, Tensor(path, state_of(value), "random key"))
        end
    end
    return state
end

"The numbers, flags and named functions among these nodes, such as a dropout's `p` or an optimiser's `eta`."
function options(found::Vector{Node})
    settings = Fields()
    for (; path, value) in found
        setting = as_setting(value)
        setting === missing || push!(settings, path => setting)
    end
    return settings
end

function as_setting(@nospecialize(value))
    value isa Union{Nothing,Bool,Base.BitInteger,Symbol} && return value
    value isa Base.IEEEFloat && return isfinite(value) ? value : string(value)  # JSON has no infinity
    (value isa Function && Base.issingletontype(typeof(value))) || return missing
    # The name of a closure holds a counter, which changes with the code that was loaded before.
    return occursin('#', string(nameof(value))) ? missing : nameof(value)
end

"The name of a model's type, with a number if a model of another type has it already."
function label_of(@nospecialize(model))
    haskey(MODELS.labels, typeof(model)) && return MODELS.labels[typeof(model)]
    label, number = type_name(model), 1
    while label in values(MODELS.labels)
        label = "$(type_name(model)) $(number += 1)"
    end
    return MODELS.labels[typeof(model)] = label
end

function remember_root(@nospecialize(model))
    for (position, root) in enumerate(MODELS.roots)
        typeof(root) === typeof(model) && return MODELS.roots[position] = model
    end
    push!(MODELS.roots, model)
end

"The model that a layer is part of, and its path there. A layer of no known model is one itself."
function root_of(@nospecialize(layer))
    for root in MODELS.roots
        typeof(root) === typeof(layer) && continue
        for node in nodes(root)
            node.value === layer && return root, node.path
        end
    end
    return layer, ""
end
