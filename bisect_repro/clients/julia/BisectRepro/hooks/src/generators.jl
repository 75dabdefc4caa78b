# Every generator of the Random library gets its state through `seed!`, so one hook finds those in layers and loaders too.
# Draws are far too frequent to hook. They are noticed by polling.

const MAX_WATCHED = 32
const MAX_SEEDINGS = 1_000  # from one line

mutable struct Generator
    const number::Int
    const rng::AbstractRNG
    state::UInt64
end

Base.@kwdef mutable struct Generators
    # Held strongly: otherwise the moment of a garbage collection would decide which draws are seen.
    const watched::Vector{Generator} = []
    const seedings::Dict{Int,Int} = Dict()  # by stack
    count::Int = 0
    is_seeding::Bool = false
    seed_at::Vector{String} = []
end

const GENERATORS = Generators()

struct Seeding <: Hook end

struct Seed
    rng::AbstractRNG
    value::Any
    stack::Int
end

function watch_generators()
    GENERATORS.seed_at = requests("BISECT_REPRO_SEED_AT")
    if seed_wanted(DEFAULT_GENERATOR)
        Random.seed!(0)
        note_seed(Seed(TaskLocalRNG(), 0, NO_STACK), "seeded")
    else
        note_seed(Seed(TaskLocalRNG(), nothing, NO_STACK), "never seeded")
    end
    seedable = Union{TaskLocalRNG,Random.Xoshiro,Random.MersenneTwister}
    for method in methods_for(Tuple{typeof(Random.seed!),seedable,Vararg})
        method.sig <: Tuple{Any,seedable,Vararg} && intercept(method, Seeding())
    end
end

function before(::Seeding, @nospecialize(call::Tuple))
    GENERATORS.is_seeding && return nothing  # these methods call one another
    stack = stack_here()
    if (GENERATORS.seedings[stack] = get(GENERATORS.seedings, stack, 0) + 1) > MAX_SEEDINGS
        say_unseen("A line seeded generators more than $MAX_SEEDINGS times. Its later seeds were not recorded.")
    else
        poll_generators(stack)
    end
    GENERATORS.is_seeding = true
    return Seed(call[2], length(call) > 2 ? call[3] : nothing, stack)
end

function after(seed::Seed, @nospecialize(_))
    if is_at(seed.stack, GENERATORS.seed_at)
        seed = Seed(Random.seed!(seed.rng, 0), 0, seed.stack)
    end
    GENERATORS.is_seeding = false
    GENERATORS.seedings[seed.stack] > MAX_SEEDINGS && return
    note_seed(seed, seed.value === nothing ? "created from entropy" : "seeded")
end

abandon(::Seed) = GENERATORS.is_seeding = false

function note_seed(seed::Seed, how::String)
    generator = generator_of(seed.rng)
    generator.state = state_of(seed.rng)
    is_default = seed.rng isa TaskLocalRNG
    type = string(nameof(typeof(seed.rng)))
    value = seed.value isa Integer && typemin(Int64) <= seed.value <= typemax(UInt64) ? Int128(seed.value) : nothing
    send("seeded", "generator" => generator.number, "name" => is_default ? DEFAULT_GENERATOR : "a $type generator",
        "how" => how, "stack" => seed.stack, "value" => value, "via" => is_default ? "Random.seed!" : type)
end

function generator_of(rng::AbstractRNG)
    watched = GENERATORS.watched
    position = findfirst(generator -> generator.rng === rng, watched)
    position === nothing || return watched[position]
    if length(watched) == MAX_WATCHED
        say_unseen("Only Julia's default generator and the $(MAX_WATCHED - 1) newest others were watched.")
        deleteat!(watched, 2)  # the first is the default one
    end
    return last(push!(watched, Generator(GENERATORS.count += 1, rng, 0)))
end

is_watched(rng::AbstractRNG) = any(generator -> generator.rng === rng, GENERATORS.watched)

function state_of(rng::AbstractRNG)
    integer, float = next_draws(rng)
    return xor(integer, reinterpret(UInt64, float))
end

"Report each generator that has moved since the last poll."
function poll_generators(stack::Int)
    for generator in GENERATORS.watched
        state = state_of(generator.rng)::UInt64
        state == generator.state && continue
        send("drew", "generator" => generator.number, "method" => "draws", "stack" => stack,
            "state" => generator.state, "moved_to" => state)
        generator.state = state
    end
end
