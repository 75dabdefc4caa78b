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
