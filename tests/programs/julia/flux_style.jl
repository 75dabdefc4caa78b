include("mocks.jl")
using .Flux: Chain, Dense, Dropout, Recur
using Random

struct Scaled
    scale::Vector{Float64}
    inner::Chain
end
(scaled::Scaled)(x) = scaled.scale .* scaled.inner(x)

Random.seed!(1)
rng = "--unseeded" in ARGS ? Xoshiro() : Xoshiro(2)  # no seed
layers = (Dense(rand(4, 3), tanh), Dropout(0.5, rng), Recur(Dense(rand(4, 4), tanh), zeros(4, 8)))
model = Scaled(ones(4), Chain(layers))
state = Optimisers.setup(Optimisers.Momentum("--faster" in ARGS ? 0.2 : 0.1, 0.9), model)
try
    model(zeros(7, 8))
catch error
    println(error)
end
for step in 1:3
    x = rand(3, 8)
    gradient = Zygote.gradient(m -> sum(abs2, m(x)), model)
    Optimisers.update!(state, model, gradient)
    if "--evaluate" in ARGS
        layers[3](ones(4, 8))  # leaves state
    end
end
if "--evaluate-last" in ARGS
    model(ones(3, 8))
end
println(typeof(model.inner), " ", layers[1].weight, " ", rand(), " ", fetch(@async rand()))
