# Runs while the package is precompiled, so that a recorded run does not wait for the hooks to compile.

struct Sample{W}
    weight::W
    rate::Float64
end

struct Leaf
    rule::Any
    state::Any
    frozen::Bool
end

function warm_up(folder::String)
    open_feed(joinpath(folder, "warm-up.feed"))
    guarded(note_seed, Seed(TaskLocalRNG(), nothing, NO_STACK), "never seeded")
    for rng in (TaskLocalRNG(), Random.Xoshiro(0), Random.MersenneTwister(0))
        guarded(after, guarded(before_in_main_task, Seeding(), (Random.seed!, rng, 1)), rng)
    end
    for T in (Float32, Float64), dimensions in 1:4
        array = ones(T, ntuple(Returns(1), dimensions))
        model = Sample((array, (; array, flag = true, f = tanh)), 0.1)
        pass = guarded(before_in_main_task, ForwardPass(), ())
        call = guarded(before_in_main_task, FluxLayer(), (model, array))
        guarded(after, guarded(before, FluxLayer(), (Sample(array, 0.1), array)), array)
        guarded(after, call, array)
        guarded(after, pass, (one(T), nothing))
        guarded(look_at_gradient, call, array)
        tree = (; weight = Leaf(Sample(0.1, 0.1), (array, 0.9), false))
        guarded(after, guarded(before_in_main_task, TreeUpdate(), (nothing, tree, model, model)), (tree, model))
        guarded(before_in_main_task, OptimiserSetup(), (nothing, nothing, model))
    end
    note_version(Random)
    guarded(finish, Int32(0))
end

"Give a global the contents that it starts with."
function reset!(state)
    fresh = typeof(state)()
    for name in fieldnames(typeof(state))
        value = getfield(state, name)
        if !isconst(typeof(state), name)
            setfield!(state, name, getfield(fresh, name))
        elseif applicable(empty!, value)
            empty!(value)
        end
    end
end

mktempdir(warm_up)
foreach(reset!, (FEED, GENERATORS, MODELS))
empty!(TRAINED)

# These change methods, which a package may not do while it is precompiled.
precompile(start, ())
precompile(watch_generators, ())
precompile(prepare_undoing, ())
precompile(hook_new_packages, ())
foreach(hook -> precompile(hook, (Module,)), values(PACKAGES))
