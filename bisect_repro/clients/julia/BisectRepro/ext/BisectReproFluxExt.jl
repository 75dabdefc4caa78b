"Records a Flux model's layers. Each output passes through an identity whose `rrule` records its gradient."
module BisectReproFluxExt

using BisectRepro: BisectRepro, Fields, Run, emit, field_key, join_path, leaves, recording, write_line, writing
using Flux: Flux, Functors, Optimisers, Zygote
using Flux.ChainRulesCore: ChainRulesCore, NoTangent, unthunk

# Flux's other layers call their parts in ways of their own, so they are recorded whole.
const CONTAINERS = Union{Flux.Chain,Flux.Parallel,Flux.SkipConnection,Flux.Maxout,Flux.PairwiseFusion}

mutable struct Place
    const run::Run
    const path::String
    const op::String
    const whole::Bool  # its parts have no records of their own
    called::Bool
end

struct Watched{L}
    watched_layer::L
    place::Place
end

Functors.@leaf Place
Flux.@layer :ignore Watched trainable = (watched_layer,)

unwrap(layer::Watched) = getfield(layer, :watched_layer)

# A mutable layer's gradient is a running total in a Ref. Every public kind of rule would copy it, and so change the
# gradient of a layer that is called twice.
function Zygote._pullback(::Zygote.AContext, ::typeof(unwrap), layer::Watched)
    pullback(::Nothing) = nothing
    pullback(gradient) = (nothing, (watched_layer = gradient, place = nothing))
    return unwrap(layer), pullback
end

"The model as it was before `watch`, sharing its arrays."
bare(model) = Functors.fmap(model; exclude = node -> node isa Watched || Functors.isleaf(node)) do node
    node isa Watched ? bare(unwrap(node)) : node
end

# A checkpoint has the same form whether or not its run was recorded.
Flux.state(model::Watched) = Flux.state(bare(model))
Flux.loadmodel!(model::Watched, source; options...) = (Flux.loadmodel!(bare(model), bare(source); options...); model)

# A copy of the model writes to the same stream, and not to a copy of its buffers.
Base.deepcopy_internal(run::Run, ::IdDict) = run

# Code that reaches into a layer, as in `model[1].weight`, goes on working.
Base.getproperty(layer::Watched, name::Symbol) =
    name in (:watched_layer, :place) ? getfield(layer, name) : getproperty(unwrap(layer), name)
Base.getindex(layer::Watched, index...) = unwrap(layer)[index...]
Base.length(layer::Watched) = length(unwrap(layer))
Base.lastindex(layer::Watched) = lastindex(unwrap(layer))
Base.iterate(layer::Watched, state...) = iterate(unwrap(layer), state...)
Base.show(io::IO, layer::Watched) = show(io, unwrap(layer))
Flux.initialstates(layer::Watched) = Flux.initialstates(unwrap(layer))

function (layer::Watched)(inputs...; options...)
    place = getfield(layer, :place)
    entering(place, layer, inputs)
    output = unwrap(layer)(inputs...; options...)
    leaving(place, layer, inputs, output)
    return tap(place, output)
end

function entering(place::Place, @nospecialize(model), @nospecialize(inputs))
    isempty(place.path) && recording(place.run) || return
    place.called || BisectRepro.parameters!(place.run, model)
    place.called = true
    BisectRepro.data!(place.run, "input", length(inputs) == 1 ? only(inputs) : inputs)
    carried = buffers(model)
    isempty(carried) || BisectRepro.state!(place.run, "", Dict(carried))
    return
end

function leaving(place::Place, @nospecialize(layer), @nospecialize(inputs), @nospecialize(output))
    recording(place.run) || return
    given = Dict{String,Any}("input" => length(inputs) == 1 ? only(inputs) : inputs)
    place.whole && merge!(given, Dict(leaf for leaf in leaves(unwrap(layer)) if is_option(leaf)))
    emit(place.run, header("layer", place), output, given)
    return
end

# Such as a dropout's `p`, a norm's `ϵ`, and `active`, which `testmode!` sets.
is_option((path, leaf)) = !isempty(path) && leaf isa Union{Nothing,Real}

ChainRulesCore.@non_differentiable entering(::Any, ::Any, ::Any)
ChainRulesCore.@non_differentiable leaving(::Any, ::Any, ::Any, ::Any)

header(type::String, place::Place) = Pair{String,Any}["type" => type, "name" => place.path, "op" => place.op]

tap(::Place, output) = output

function ChainRulesCore.rrule(::typeof(tap), place::Place, output)
    function pullback(incoming)
        gradient = unthunk(incoming)
        emit(place.run, header("layer gradient", place), plain(gradient))
        return NoTangent(), NoTangent(), gradient
    end
    return output, pullback
end

plain(gradient) = gradient
plain(::ChainRulesCore.AbstractZero) = nothing
plain(gradient::ChainRulesCore.AbstractThunk) = plain(unthunk(gradient))
plain(gradient::ChainRulesCore.Tangent) = map(plain, ChainRulesCore.backing(gradient))

BisectRepro.watch(run::Run, model) = recording(run) ? wrap(run, model, "") : model

function wrap(run::Run, @nospecialize(layer), path::String)
    opened = layer isa CONTAINERS || parentmodule(typeof(layer)) !== Flux
    inner = opened ? wrap_parts(run, layer, path) : layer
    return Watched(inner, Place(run, path, string(nameof(typeof(layer))), inner === layer, false))
end

function wrap_parts(run::Run, @nospecialize(node), path::String)
    parts, rebuild = Functors.functor(node)
    parts isa Union{Tuple,NamedTuple,AbstractVector} && !isempty(parts) || return node
    wrapped = [wrap_part(run, part, join_path(path, key_of(key, parts))) for (key, part) in zip(keys(parts), parts)]
    all(Base.splat(===), zip(wrapped, parts)) && return node
    try
        rebuilt = rebuild(parts isa NamedTuple ? NamedTuple{keys(parts)}(Tuple(wrapped)) : parts isa Tuple ? Tuple(wrapped) : wrapped)
        return rebuilt
    catch error
        error isa Union{MethodError,TypeError} || rethrow()
        text = "The layers inside $(nameof(typeof(node))) were not recorded one by one, because its fields have fixed types."
        writing(() -> write_line(run, "type" => "blind spot", "text" => text), run)
        return node
    end
end

key_of(key, parts) = key isa Symbol ? field_key(key, length(parts)) : string(key)

function wrap_part(run::Run, @nospecialize(part), path::String)
    (part isa Function || Functors.isleaf(part) || BisectRepro.holds_numbers(part)) && return part
    return isempty(methods(part)) ? wrap_parts(run, part, path) : wrap(run, part, path)
end

function arrays(@nospecialize(model), trainable::Bool)
    learned = Base.IdSet{Any}(Optimisers.trainables(model))
    return filter!(((_, leaf),) -> leaf isa AbstractArray && (leaf in learned) == trainable, leaves(model))
end

buffers(model) = arrays(model, false)

BisectRepro.tensors(model::Watched) = arrays(model, true)
BisectRepro.children(layer::Watched) = Pair{String,Any}["" => unwrap(layer)]
# A rule's rate is no state: `config!` takes it.
BisectRepro.children(leaf::Optimisers.Leaf) = Pair{String,Any}["" => leaf.state]

end
