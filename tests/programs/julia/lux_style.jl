include("mocks.jl")
using Random

model = Lux.Cell()
parameters, state = Lux.LuxCore.setup(Xoshiro(0), model)
optimiser = Optimisers.setup(Optimisers.Momentum(0.1, 0.9), parameters)
for step in 1:3
    gradient = Zygote.gradient(p -> sum(first(model(ones(2, 5), p, state))), parameters)
    Optimisers.update!(optimiser, parameters, gradient)
    if "--evaluate" in ARGS
        global _, state = model(ones(2, 5), parameters, state)  # leaves state
    end
end
