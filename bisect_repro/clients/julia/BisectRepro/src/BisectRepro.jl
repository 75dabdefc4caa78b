"""
Records a training run for bisect-repro, as a stream of JSON lines and raw bytes.

    run = BisectRepro.start()
    for (x, y) in batches
        data!(run, "batch", (; x, y))
        h = record!(run, "hidden", tanh.(W * x); inputs = (; W, x))
        step!(run, (; W))
    end

Then: `bisect-repro check -- julia train.jl`.
"""
module BisectRepro

using LinearAlgebra: BLAS
using Random: Random, AbstractRNG

export config!, data!, generator!, gradients!, parameters!, record!, state!, step!, watch

include("json.jl")
include("trees.jl")
include("stacks.jl")
include("process.jl")
include("stream.jl")
include("recording.jl")

"""
    model = watch(run, model)

The same Flux model, sharing its arrays, with each layer's output and that output's gradient recorded.
Call it before `Flux.setup`. It needs `using Flux`.
"""
function watch end

function __init__()
    # Here and not in `start`, so that draws between the top of the script and `start` count too.
    seed_wanted(DEFAULT_GENERATOR) && Random.seed!(0)
    STATE_AT_LOAD[] = fingerprint(Random.default_rng())
    return
end

# Compiled with the package, so that a run does not wait for it.
if ccall(:jl_generating_output, Cint, ()) == 1
    mktempdir() do folder
        run = open_stream(joinpath(folder, "warm-up.jsonl"), true)
        for T in (Float32, Float64)
            x = ones(T, 2, 2)
            data!(run, "x", (; x, y = [1, 2]))
            record!(run, "y", x; inputs = (; x, rate = 0.1, mode = :train))
            state!(run, "h", ones(T, 2))
            parameters!(run, Dict("w" => x))
            gradients!(run, [x])
            config!(run; rate = 0.1)
            step!(run, (x, one(T)))
        end
        finish(run)
    end
end

end
