# Small modules with the names and the calls that the hooks look for. No registry is reachable from CI, so the real
# packages cannot be installed there. They are announced as loaded packages are, which spares precompiling them.

module Optimisers
abstract type AbstractRule end

struct Momentum <: AbstractRule
    eta::Float64
    rho::Float64
end

mutable struct Leaf
    rule::AbstractRule
    state::Any
    frozen::Bool
end

fields(node) = NamedTuple(name => getfield(node, name) for name in fieldnames(typeof(node)))
trainable(node) = fields(node)

"A tree like the model's, with `f` of each trainable array."
map_weights(f, array::Array) = f(array)
map_weights(f, node::Union{Tuple,NamedTuple}) = map(child -> map_weights(f, child), node)
map_weights(f, node) = map_weights(f, trainable(node))

setup(rule::AbstractRule, model) = map_weights(array -> Leaf(rule, zero(array), false), model)

function update!(tree, model, gradient, higher...)
    step!(tree, model, gradient)
    return tree, model
end

function step!(leaf::Leaf, weight, gradient)
    leaf.state = leaf.rule.rho .* leaf.state .+ gradient
    weight .-= leaf.rule.eta .* leaf.state
end

step!(tree, node, gradient) = foreach(key -> step!(tree[key], getfield(node, key), gradient[key]), keys(tree))
end

module Zygote
using ..Optimisers: map_weights

abstract type AContext end
struct Context <: AContext end
struct Params end

function _pullback end
unthunk_tangent(gradient) = gradient

"It does not differentiate. What it returns depends on the loss and on each weight, which is all that the tests need."
function pullback(f, ::AContext, arguments...)
    loss = f(arguments...)
    return loss, _ -> map_weights(array -> first(loss) .* sin.(array), arguments)
end

pullback(f, ::Params) = error("implicit parameters are not mocked")
gradient(f, model) = pullback(f, Context(), model)[2](1)[1]
end

module Flux
using ..Optimisers: Optimisers
using Random: AbstractRNG

struct Chain{T<:Tuple}
    layers::T
end
(chain::Chain)(x) = foldl((value, layer) -> layer(value), chain.layers; init = x)

struct Dense{F}
    weight::Matrix{Float64}
    σ::F
end
function (dense::Dense)(x::AbstractMatrix{T}) where {T}
    size(x, 1) == size(dense.weight, 2) || throw(DimensionMismatch("the input has other rows"))
    return T.(dense.σ.(dense.weight * x))
end

mutable struct Dropout
    p::Float64
    rng::AbstractRNG
end
(dropout::Dropout)(x) = x .* (rand(dropout.rng, size(x)...) .> dropout.p)

mutable struct Recur
    cell::Dense
    state::Matrix{Float64}
end
(recur::Recur)(x) = recur.state = recur.cell(x .+ recur.state)
Optimisers.trainable(recur::Recur) = (; recur.cell)
end

module Lux
module LuxCore
abstract type AbstractLuxLayer end
setup(rng, layer::AbstractLuxLayer) = (; weight = rand(rng, 2, 2)), (; carry = nothing)
end

struct Cell <: LuxCore.AbstractLuxLayer end
function (::Cell)(x, parameters, state)
    carry = tanh.(parameters.weight * x .+ something(state.carry, 0))
    return carry, (; carry)
end
end

for (number, mock) in enumerate((Optimisers, Zygote, Flux, Lux))
    package = Base.PkgId(Base.UUID(number), string(nameof(mock)))
    Base.loaded_modules[package] = mock
    push!(Base.loaded_modules_order, mock)
    foreach(callback -> callback(package), Base.package_callbacks)
end
